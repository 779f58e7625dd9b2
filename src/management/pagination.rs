//! Cursor-based pagination.

use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

use super::parameter_error::ParameterError;

#[derive(Debug, Serialize, ToSchema)]
pub struct Page<T> {
    pub items: Vec<T>,
    /// The value of `after` for the next page. Null on the last page.
    pub next: Option<String>,
}

impl<T> Page<T> {
    /// Builds a page from the first `limit` of `items`. Any further item shows that there is a next page.
    pub(super) fn from_items(mut items: Vec<T>, limit: usize, get_cursor: impl Fn(&T) -> String) -> Self {
        let has_more = items.len() > limit;
        items.truncate(limit);
        Self { next: items.last().filter(|_| has_more).map(get_cursor), items }
    }

    /// Returns the page of `sorted_items` that follows the cursor `after`.
    ///
    /// The cursor is an item's sort key, which must be unique and immutable. It therefore stays valid when
    /// items are added or removed, including that item.
    pub(super) fn from_sorted<K: Ord + Serialize + DeserializeOwned>(
        sorted_items: Vec<T>,
        after: Option<&str>,
        limit: usize,
        get_sort_key: impl Fn(&T) -> K,
    ) -> Result<Self, ParameterError> {
        let last_key: Option<K> = parse_cursor(after)?;
        let start = last_key.map_or(0, |last_key| sorted_items.partition_point(|item| get_sort_key(item) <= last_key));
        let items = sorted_items.into_iter().skip(start).take(limit + 1).collect();
        Ok(Self::from_items(items, limit, |item| serde_json::json!(get_sort_key(item)).to_string()))
    }
}

/// Parses the `after` parameter. Every cursor except a key id is the JSON of a sort key.
pub(super) fn parse_cursor<T: DeserializeOwned>(after: Option<&str>) -> Result<Option<T>, ParameterError> {
    let parse = |text| {
        serde_json::from_str(text).map_err(|_| {
            ParameterError::from_value("after", text, "must be a cursor that this list returned as `next`")
        })
    };
    after.map(parse).transpose()
}

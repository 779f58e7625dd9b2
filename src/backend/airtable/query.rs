//! A client's filters and pagination. They are evaluated on the snapshot and never sent to Airtable.

use std::ops::Range;

use super::snapshot::TableSnapshot;
use crate::error::Rejection;

const MAX_FILTERS: usize = 32;

#[derive(Clone, Debug, Default)]
pub struct Query {
    /// Each filter's index in the route's `fields`, and its required value.
    filters: Vec<(usize, String)>,
    limit: Option<usize>,
    offset: usize,
}

/// The indexes of the rows that a query selects.
pub(super) enum Selection {
    All,
    Range(Range<usize>),
    Indexes(Vec<usize>),
}

impl Query {
    pub fn parse(query: &str, fields: &[String]) -> Result<Self, Rejection> {
        let mut parsed = Self::default();
        for (name, value) in url::form_urlencoded::parse(query.as_bytes()) {
            let parse_number = || {
                value.parse().map_err(|_| {
                    Rejection::bad_request(format!("The query parameter `{name}` must be a non-negative integer."))
                })
            };
            match (&*name, fields.iter().position(|field| *field == name)) {
                ("limit", _) => parsed.limit = Some(parse_number()?),
                ("offset", _) => parsed.offset = parse_number()?,
                (_, Some(_)) if parsed.filters.len() == MAX_FILTERS => {
                    return Err(Rejection::bad_request(format!(
                        "The query has too many filters; the maximum is {MAX_FILTERS}."
                    )));
                }
                (_, Some(field)) => parsed.filters.push((field, value.into_owned())),
                (_, None) => {
                    return Err(Rejection::bad_request(format!(
                        "The query has an unknown parameter. It can contain only limit, offset and these fields: {}.",
                        fields.join(", ")
                    )));
                }
            }
        }
        Ok(parsed)
    }

    pub(super) fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    pub(super) fn select_rows(&self, table: &TableSnapshot) -> Selection {
        let limit = self.limit.unwrap_or(usize::MAX);
        let matches: Vec<_> = self.filters.iter().map(|(field, value)| table.find_rows(*field, value)).collect();
        let Some(shortest_match) = matches.iter().min_by_key(|rows| rows.len()) else {
            let range = self.offset..self.offset.saturating_add(limit).min(table.get_row_count());
            return if range == (0..table.get_row_count()) { Selection::All } else { Selection::Range(range) };
        };
        let intersection = shortest_match
            .iter()
            .filter(|row| matches.len() == 1 || matches.iter().all(|rows| rows.binary_search(row).is_ok()));
        Selection::Indexes(intersection.skip(self.offset).take(limit).map(|&row| row as usize).collect())
    }
}

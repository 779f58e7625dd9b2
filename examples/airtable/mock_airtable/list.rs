//! Lists a table with pagination offsets that can expire.

use std::cmp::Ordering;
use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use super::error::Error;
use super::formula::{Formula, compare_values};
use super::table::{Record, Table};

const MAX_PAGE_SIZE: usize = 100;

/// The parameters of a listing, from a query or from the body of `listRecords`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListParameters {
    page_size: Option<usize>,
    max_records: Option<usize>,
    offset: Option<String>,
    view: Option<String>,
    filter_by_formula: String,
    fields: Vec<String>,
    sort: Vec<Sort>,
}

#[derive(Default, Deserialize)]
struct Sort {
    field: String,
    direction: Option<String>,
}

impl ListParameters {
    pub fn from_json(body: Value) -> Result<Self, Error> {
        serde_json::from_value(body).map_err(|error| Error::invalid_request(&error.to_string()))
    }

    pub fn from_query(query: &[(String, String)]) -> Result<Self, Error> {
        let mut parameters = Self::default();
        for (name, value) in query {
            let invalid = || Error::invalid_request(&format!("Invalid parameter {name}"));
            match name.as_str() {
                "pageSize" => parameters.page_size = Some(value.parse().map_err(|_| invalid())?),
                "maxRecords" => parameters.max_records = Some(value.parse().map_err(|_| invalid())?),
                "offset" => parameters.offset = Some(value.clone()),
                "view" => parameters.view = Some(value.clone()),
                "filterByFormula" => parameters.filter_by_formula = value.clone(),
                "fields[]" => parameters.fields.push(value.clone()),
                "fields" => return Err(invalid()),
                _ if name.starts_with("sort") => parameters.set_sort(name, value).ok_or_else(invalid)?,
                _ => {}
            }
        }
        Ok(parameters)
    }

    /// Takes `sort[0][field]` or `sort[0][direction]`.
    fn set_sort(&mut self, name: &str, value: &str) -> Option<()> {
        let (index, part) = name.strip_prefix("sort[")?.split_once(']')?;
        let index = usize::from(index.parse::<u8>().ok()?);
        if self.sort.len() <= index {
            self.sort.resize_with(index + 1, Sort::default);
        }
        match part {
            "[field]" => self.sort[index].field = value.to_owned(),
            "[direction]" => self.sort[index].direction = Some(value.to_owned()),
            _ => return None,
        }
        Some(())
    }

    /// The ids of all the records that the listing covers, in its order.
    fn select(&self, table: &Table) -> Result<Vec<String>, Error> {
        let view = match &self.view {
            None => "",
            Some(name) => table
                .views
                .get(name)
                .ok_or_else(|| Error::invalid("VIEW_NAME_NOT_FOUND", &format!("View {name} not found")))?,
        };
        let view = Formula::parse(view, table)?;
        let filter = Formula::parse(&self.filter_by_formula, table)?;
        for sort in &self.sort {
            table.check_field(&sort.field)?;
            if !matches!(sort.direction.as_deref(), None | Some("asc" | "desc")) {
                return Err(Error::invalid_request("A direction is asc or desc"));
            }
        }
        let mut records: Vec<_> =
            (table.records()).filter(|record| view.matches(record) && filter.matches(record)).collect();
        records.sort_by(|a, b| (self.sort.iter()).fold(Ordering::Equal, |order, sort| order.then(sort.order(a, b))));
        records.truncate(self.max_records.unwrap_or(usize::MAX));
        Ok(records.iter().map(|record| record.id.clone()).collect())
    }
}

impl Sort {
    fn order(&self, a: &Record, b: &Record) -> Ordering {
        let order = compare_values(a.cell(&self.field), b.cell(&self.field));
        match self.direction.as_deref() {
            Some("desc") => order.reverse(),
            _ => order,
        }
    }
}

/// The open pagination iterators. Each retains the record order of its first page.
#[derive(Default)]
pub struct Paginations {
    pub pages_until_expiry: Option<usize>,
    active_iterators: HashMap<String, Vec<String>>,
    iterator_count: u64,
}

impl Paginations {
    pub fn page(&mut self, table: &Table, parameters: ListParameters) -> Result<Value, Error> {
        let size = parameters.page_size.unwrap_or(MAX_PAGE_SIZE);
        if !(1..=MAX_PAGE_SIZE).contains(&size) {
            return Err(Error::invalid_request("pageSize is from 1 to 100"));
        }
        (parameters.fields.iter()).try_for_each(|field| table.check_field(field))?;
        let (iterator_id, start) = match &parameters.offset {
            Some(offset) => self.resume(offset).ok_or_else(|| {
                Error::invalid("LIST_RECORDS_ITERATOR_NOT_AVAILABLE", "The offset is no longer valid.")
            })?,
            None => (self.begin(parameters.select(table)?), 0),
        };

        let ids = &self.active_iterators[&iterator_id][start..];
        let records: Vec<_> = (ids.iter().take(size))
            .filter_map(|id| table.record(id))
            .map(|record| record.to_json(&parameters.fields))
            .collect();
        let mut page = json!({ "records": records });
        if ids.len() > size {
            page["offset"] = format!("{iterator_id}/{}", ids[size - 1]).into();
        } else if start == 0 {
            self.active_iterators.remove(&iterator_id);
        }
        self.count_page();
        Ok(page)
    }

    pub fn expire_all(&mut self) {
        self.active_iterators.clear();
    }

    fn begin(&mut self, ids: Vec<String>) -> String {
        self.iterator_count += 1;
        let iterator_id = format!("itr{:014}", self.iterator_count);
        self.active_iterators.insert(iterator_id.clone(), ids);
        iterator_id
    }

    fn resume(&self, offset: &str) -> Option<(String, usize)> {
        let (iterator_id, last) = offset.split_once('/')?;
        let position = self.active_iterators.get(iterator_id)?.iter().position(|id| id == last)?;
        Some((iterator_id.to_owned(), position + 1))
    }

    fn count_page(&mut self) {
        match self.pages_until_expiry.take() {
            Some(0 | 1) => self.expire_all(),
            Some(pages) => self.pages_until_expiry = Some(pages - 1),
            None => {}
        }
    }
}

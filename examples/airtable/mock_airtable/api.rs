//! Finds the base, table and operation that a request names.

use std::collections::HashMap;

use axum::body::Bytes;
use axum::http::{HeaderMap, Method, Uri, header};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::error::Error;
use super::list::{ListParameters, Paginations};
use super::table::Table;
use super::write::{self, Update};

/// A request with its path and query decoded.
pub struct Request {
    method: Method,
    segments: Vec<String>,
    query: Vec<(String, String)>,
    /// `None` unless the request declares it as JSON.
    body: Option<Bytes>,
}

impl Request {
    pub fn new(method: &Method, uri: &Uri, headers: &HeaderMap, body: &Bytes) -> Self {
        // airtable.js ends a table's path with a slash.
        let path = uri.path().strip_suffix('/').unwrap_or(uri.path());
        let query = uri.query().unwrap_or_default();
        let is_json =
            headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"application/json"));
        Self {
            method: method.clone(),
            // Splitting comes before decoding, since a table's name may hold a slash.
            segments: (path.split('/').skip(1))
                .map(|segment| percent_decode_str(segment).decode_utf8_lossy().into_owned())
                .collect(),
            query: url::form_urlencoded::parse(query.as_bytes()).into_owned().collect(),
            body: is_json.then(|| body.clone()),
        }
    }

    /// The base whose rate this request counts against.
    pub fn base(&self) -> Option<&str> {
        match self.path()[..] {
            ["v0", "meta", "bases", base, ..] | ["v0", "bases", base, ..] => Some(base),
            ["v0", "meta", ..] => None,
            ["v0", base, ..] => Some(base),
            _ => None,
        }
    }

    fn path(&self) -> Vec<&str> {
        self.segments.iter().map(String::as_str).collect()
    }

    fn json(&self) -> Result<Value, Error> {
        (self.body.as_ref())
            .and_then(|body| serde_json::from_slice(body).ok())
            .filter(Value::is_object)
            .ok_or_else(|| Error::invalid("INVALID_REQUEST_BODY", "Could not parse request body"))
    }
}

/// Every base, and the open pagination iterators.
#[derive(Default)]
pub struct Workspace {
    bases: HashMap<String, Vec<Table>>,
    pub paginations: Paginations,
}

impl Workspace {
    pub fn add_table(&mut self, base: &str, name: &str, fields: &[&str]) {
        let tables = self.bases.entry(base.to_owned()).or_default();
        tables.retain(|table| table.name != name);
        tables.push(Table::new(name, fields));
    }

    pub fn table(&mut self, base: &str, name_or_id: &str) -> Result<&mut Table, Error> {
        find_table(&mut self.bases, base, name_or_id)
    }

    pub fn handle_request(&mut self, request: &Request, user: &str) -> Result<Value, Error> {
        match (request.method.as_str(), &request.path()[..]) {
            ("GET", ["v0", "meta", "whoami"]) => Ok(json!({ "id": user })),
            ("GET", ["v0", "meta", "bases", base, "tables"]) => {
                let tables: Vec<_> = self.base(base)?.iter().map(Table::schema).collect();
                Ok(json!({ "tables": tables }))
            }
            ("GET", ["v0", "bases", base, "webhooks"]) => self.base(base).map(|_| json!({ "webhooks": [] })),
            (_, ["v0", "meta" | "bases", ..]) => Err(Error::no_such_endpoint()),
            (_, ["v0", base, table, rest @ ..]) => self.handle_table_request(request, base, table, rest),
            _ => Err(Error::no_such_endpoint()),
        }
    }

    fn handle_table_request(
        &mut self,
        request: &Request,
        base: &str,
        table: &str,
        rest: &[&str],
    ) -> Result<Value, Error> {
        let table = find_table(&mut self.bases, base, table)?;
        match (request.method.as_str(), rest) {
            ("GET" | "HEAD", []) => self.paginations.page(table, ListParameters::from_query(&request.query)?),
            ("POST", ["listRecords"]) => self.paginations.page(table, ListParameters::from_json(request.json()?)?),
            // Like Airtable, this finds a record in any table of the base.
            ("GET" | "HEAD", [id]) => (self.base(base)?.iter())
                .find_map(|table| table.record(id))
                .map(|record| record.to_json(&[]))
                .ok_or_else(Error::missing),
            ("POST", []) => write::create(table, &request.json()?),
            ("PATCH", []) => write::update_many(table, &request.json()?, Update::Merge),
            ("PUT", []) => write::update_many(table, &request.json()?, Update::Replace),
            ("PATCH", [id]) => write::update(table, id, &request.json()?, Update::Merge),
            ("PUT", [id]) => write::update(table, id, &request.json()?, Update::Replace),
            ("DELETE", []) => write::delete_many(table, &request.query),
            ("DELETE", [id]) => write::delete(table, id),
            _ => Err(Error::no_such_endpoint()),
        }
    }

    fn base(&self, base: &str) -> Result<&Vec<Table>, Error> {
        self.bases.get(base).ok_or_else(Error::missing)
    }
}

fn find_table<'a>(
    bases: &'a mut HashMap<String, Vec<Table>>,
    base: &str,
    name_or_id: &str,
) -> Result<&'a mut Table, Error> {
    (bases.get_mut(base).into_iter().flatten())
        .find(|table| table.name == name_or_id || table.id == name_or_id)
        .ok_or_else(Error::missing)
}

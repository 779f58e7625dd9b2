//! A small part of Airtable's formulas: fields, literals, comparisons, `AND`, `OR` and `NOT`.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use serde_json::Value;

use super::error::Error;
use super::table::{Record, Table};

/// Each operator with the orderings that satisfy it. An operator precedes any operator that is its prefix.
const COMPARISONS: [(&str, &[Ordering]); 6] = [
    ("!=", &[Less, Greater]),
    ("<=", &[Less, Equal]),
    (">=", &[Greater, Equal]),
    ("=", &[Equal]),
    ("<", &[Less]),
    (">", &[Greater]),
];

pub enum Formula {
    Literal(Value),
    Field(String),
    Compare(Box<[Formula; 2]>, &'static [Ordering]),
    And(Vec<Formula>),
    Or(Vec<Formula>),
    Not(Box<Formula>),
}

impl Formula {
    /// An empty formula matches every record.
    pub fn parse(text: &str, table: &Table) -> Result<Self, Error> {
        if text.is_empty() {
            return Ok(Self::Literal(true.into()));
        }
        let mut parser = Parser { rest: text, table };
        let formula = parser.parse_comparison();
        formula.filter(|_| parser.rest.trim().is_empty()).ok_or_else(|| {
            Error::invalid(
                "INVALID_FILTER_BY_FORMULA",
                "The formula for filtering records is invalid, or names an unknown field.",
            )
        })
    }

    pub fn matches(&self, record: &Record) -> bool {
        match self.value(record) {
            Value::Null => false,
            Value::Bool(is_true) => is_true,
            Value::Number(number) => number.as_f64() != Some(0.0),
            other => other != "",
        }
    }

    fn value(&self, record: &Record) -> Value {
        match self {
            Self::Literal(value) => value.clone(),
            Self::Field(name) => record.cell(name).clone(),
            Self::Compare(sides, orderings) => {
                let order = compare_values(&sides[0].value(record), &sides[1].value(record));
                orderings.contains(&order).into()
            }
            Self::And(parts) => parts.iter().all(|part| part.matches(record)).into(),
            Self::Or(parts) => parts.iter().any(|part| part.matches(record)).into(),
            Self::Not(part) => (!part.matches(record)).into(),
        }
    }
}

/// Orders empty cells first, then numbers and checkboxes by value, then all other values as text.
pub fn compare_values(a: &Value, b: &Value) -> Ordering {
    let key = |value: &Value| match value {
        Value::Null | Value::Bool(false) => (0, 0.0, String::new()),
        Value::String(text) if text.is_empty() => (0, 0.0, String::new()),
        Value::Bool(true) => (1, 1.0, String::new()),
        Value::Number(number) => (1, number.as_f64().unwrap_or_default(), String::new()),
        Value::String(text) => (2, 0.0, text.clone()),
        other => (2, 0.0, other.to_string()),
    };
    key(a).partial_cmp(&key(b)).unwrap_or(Equal)
}

struct Parser<'a> {
    rest: &'a str,
    table: &'a Table,
}

impl<'a> Parser<'a> {
    fn parse_comparison(&mut self) -> Option<Formula> {
        let left = self.parse_term()?;
        match COMPARISONS.iter().find(|(operator, _)| self.consume_token(operator)) {
            Some((_, orderings)) => Some(Formula::Compare(Box::new([left, self.parse_term()?]), orderings)),
            None => Some(left),
        }
    }

    fn parse_term(&mut self) -> Option<Formula> {
        if self.consume_token("{") {
            let name = self.until("}")?;
            return self.field(name);
        }
        if let Some(quote) = ["'", "\""].into_iter().find(|quote| self.consume_token(quote)) {
            return Some(Formula::Literal(self.until(quote)?.into()));
        }
        let word = self.read_word();
        if self.consume_token("(") {
            return self.parse_function(word);
        }
        match word.parse::<f64>() {
            Ok(number) => Some(Formula::Literal(number.into())),
            Err(_) => self.field(word),
        }
    }

    fn parse_function(&mut self, name: &str) -> Option<Formula> {
        let mut arguments = Vec::new();
        while !self.consume_token(")") {
            if !arguments.is_empty() && !self.consume_token(",") {
                return None;
            }
            arguments.push(self.parse_comparison()?);
        }
        match (name.to_ascii_uppercase().as_str(), arguments.len()) {
            ("AND", 1..) => Some(Formula::And(arguments)),
            ("OR", 1..) => Some(Formula::Or(arguments)),
            ("NOT", 1) => Some(Formula::Not(Box::new(arguments.pop()?))),
            ("TRUE", 0) => Some(Formula::Literal(true.into())),
            ("FALSE" | "BLANK", 0) => Some(Formula::Literal(Value::Null)),
            ("", 1) => arguments.pop(),
            _ => None,
        }
    }

    fn field(&self, name: &str) -> Option<Formula> {
        self.table.check_field(name).ok()?;
        Some(Formula::Field(name.to_owned()))
    }

    fn consume_token(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_start();
        let after = self.rest.strip_prefix(token);
        self.rest = after.unwrap_or(self.rest);
        after.is_some()
    }

    fn until(&mut self, end: &str) -> Option<&'a str> {
        let (text, after) = self.rest.split_once(end)?;
        self.rest = after;
        Some(text)
    }

    fn read_word(&mut self) -> &'a str {
        let end = (self.rest).find(|c: char| !c.is_alphanumeric() && !"_.-".contains(c));
        let (word, after) = self.rest.split_at(end.unwrap_or(self.rest.len()));
        self.rest = after;
        word
    }
}

//! Wrappers that give raw config values a source span or a short form.

use std::borrow::Cow;
use std::ops::{Deref, Range};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use serde_untagged::UntaggedEnumVisitor;

/// A value and its byte range in the file. Unlike `toml::Spanned`, it implements `JsonSchema` and `Deref`.
#[derive(Deserialize)]
#[serde(transparent)]
pub(super) struct Spanned<T>(toml::Spanned<T>);

pub(super) type SpannedString = Spanned<String>;

impl<T> Spanned<T> {
    pub fn span(&self) -> Range<usize> {
        self.0.span()
    }
}

impl<T> Deref for Spanned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.get_ref()
    }
}

impl<T: JsonSchema> JsonSchema for Spanned<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        T::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        generator.subschema_for::<T>()
    }
}

/// A table, or its short form: `"10/minute"` for a limit, `true` for a queue.
pub(super) enum Either<Short, Table> {
    Short(Short),
    Table(Table),
}

// `#[serde(untagged)]` would lose the spans of the table's values and the name of an unknown field.
impl<'de, Table: Deserialize<'de>> Deserialize<'de> for Either<String, Table> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("a string or a table")
            .string(|text| Ok(Self::Short(text.to_owned())))
            .map(|table| table.deserialize().map(Self::Table))
            .deserialize(deserializer)
    }
}

impl<'de, Table: Deserialize<'de>> Deserialize<'de> for Either<bool, Table> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        UntaggedEnumVisitor::new()
            .expecting("true, false or a table")
            .bool(|is_enabled| Ok(Self::Short(is_enabled)))
            .map(|table| table.deserialize().map(Self::Table))
            .deserialize(deserializer)
    }
}

impl<Short: JsonSchema, Table: JsonSchema> JsonSchema for Either<Short, Table> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        Table::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        json_schema!({ "anyOf": [generator.subschema_for::<Short>(), generator.subschema_for::<Table>()] })
    }
}

/// TOML has no null, and a nullable type turns an editor's specific error into "matches no alternative".
pub(super) fn remove_null_types(schema: &mut Schema) {
    if let Some(Value::Array(types)) = schema.get("type")
        && let [only_type] = types.iter().filter(|name| *name != "null").collect::<Vec<_>>()[..]
    {
        let only_type = only_type.clone();
        schema.insert("type".into(), only_type);
    }
    if let Some(Value::Array(mut alternatives)) = schema.remove("anyOf") {
        alternatives.retain(|alternative| alternative["type"] != "null");
        schema.insert(if alternatives.len() == 1 { "allOf" } else { "anyOf" }.into(), alternatives.into());
    }
    if schema.get("default") == Some(&Value::Null) {
        schema.remove("default");
    }
}

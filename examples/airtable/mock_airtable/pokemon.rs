//! The table that the mock starts with.

use serde_json::{Value, json};

pub const FIELDS: [&str; 4] = ["name", "url", "number", "type"];

const POKEMON: [(&str, &str); 12] = [
    ("bulbasaur", "grass"),
    ("ivysaur", "grass"),
    ("venusaur", "grass"),
    ("charmander", "fire"),
    ("charmeleon", "fire"),
    ("charizard", "fire"),
    ("squirtle", "water"),
    ("wartortle", "water"),
    ("blastoise", "water"),
    ("caterpie", "bug"),
    ("metapod", "bug"),
    ("butterfree", "bug"),
];

pub fn build_rows() -> impl Iterator<Item = Value> {
    (1..).zip(POKEMON).map(|(number, (name, kind))| {
        let url = format!("https://pokedex.example.com/pokemon/{number}");
        json!({ "name": name, "url": url, "number": number, "type": kind })
    })
}

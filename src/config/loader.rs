//! Runs the stages of a config load: parse, select, expand, deserialize and validate.

use std::path::PathBuf;

use serde::Deserialize;
use toml::de::{DeTable, Deserializer};

use super::diagnostic::Diagnostics;
use super::toml_error::{describe_schema_error, describe_syntax_error};
use super::{Config, ConfigError, LoadMode, Overrides, expand, options, raw, read_text, select, validate};

/// The path and overrides of a config, retained for reloads.
#[derive(Clone, Debug)]
pub struct Loader {
    pub path: PathBuf,
    pub overrides: Overrides,
}

impl Loader {
    /// The default `server.data_dir`, relative to the config file.
    pub const DEFAULT_DATA_DIRECTORY: &str = options::DEFAULT_DATA_DIRECTORY;

    pub fn load(&self, mode: LoadMode) -> Result<Config, ConfigError> {
        self.load_watching(mode, &mut Vec::new())
    }

    /// Like [`Self::load`], and appends every file that the config depends on to `watched_files`, even on an error.
    pub fn load_watching(&self, mode: LoadMode, watched_files: &mut Vec<PathBuf>) -> Result<Config, ConfigError> {
        watched_files.push(self.path.clone());
        let text = read_text(&self.path).map_err(|error| {
            let hint = if self.path.exists() { "" } else { "; create it with `tollgate init --upstream URL`" };
            ConfigError(format!("{error}{hint}"))
        })?;
        self.parse(&text, mode, &|name| std::env::var(name).ok(), watched_files)
    }

    /// Loads `text` as the contents of `self.path`, with `get_variable` as the environment.
    pub fn parse(
        &self,
        text: &str,
        mode: LoadMode,
        get_variable: &dyn Fn(&str) -> Option<String>,
        watched_files: &mut Vec<PathBuf>,
    ) -> Result<Config, ConfigError> {
        let mut diagnostics = Diagnostics::new(&self.path, text, watched_files);
        match self.run_stages(text, mode, get_variable, &mut diagnostics) {
            Some(config) if diagnostics.is_empty() => Ok(config),
            _ => Err(diagnostics.into_error()),
        }
    }

    fn run_stages(
        &self,
        text: &str,
        mode: LoadMode,
        get_variable: &dyn Fn(&str) -> Option<String>,
        diagnostics: &mut Diagnostics<'_>,
    ) -> Option<Config> {
        let mut tree = DeTable::parse(text)
            .map_err(|error| diagnostics.report(error.span(), describe_syntax_error(&error, text)))
            .ok()?;
        select::remove_unused_settings(tree.get_mut(), mode, &self.overrides);
        expand::expand_references(tree.get_mut(), mode, get_variable, diagnostics);
        if !diagnostics.is_empty() {
            return None;
        }
        let file = raw::File::deserialize(Deserializer::from(tree))
            .map_err(|error| {
                let (span, message) = describe_schema_error(&error, text);
                diagnostics.report(span, message);
            })
            .ok()?;
        validate::build_config(file, mode, &self.overrides, diagnostics)
    }
}

//! Collects config errors, and renders each with its key path and redacted source line.

use std::collections::HashSet;
use std::fmt::{Display, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};
use toml::de::DeTable;

use super::ConfigError;
use super::key_path::find_setting;
use super::redact::redact_line;
use super::serde_helpers::SpannedString;

/// The maximum number of diagnostics in an error, and of names in a suggestion.
const MAX_LISTED_COUNT: usize = 20;

/// The file being loaded, and the errors found in it so far.
pub(super) struct Diagnostics<'a> {
    path: &'a Path,
    text: &'a str,
    watched_files: &'a mut Vec<PathBuf>,
    entries: Vec<Diagnostic>,
    expansions: Vec<Expansion>,
}

struct Diagnostic {
    span: Option<Range<usize>>,
    message: String,
}

/// A message about `span` shows `reference` instead of `value`, which may be a secret.
struct Expansion {
    span: Range<usize>,
    reference: String,
    value: String,
}

impl Expansion {
    /// Replaces the value, and each backquoted text that contains part of it, since parsers quote normalized fragments.
    fn redact_message(&self, message: &str) -> String {
        let value = self.value.to_lowercase();
        let fragments: HashSet<_> = value.as_bytes().array_windows::<4>().collect();
        let has_fragment =
            |text: &str| text.to_lowercase().as_bytes().array_windows::<4>().any(|window| fragments.contains(window));
        let message = message.replace(&self.value, &self.reference);
        let parts = message
            .split('`')
            .enumerate()
            .map(|(index, part)| if index % 2 == 1 && has_fragment(part) { &self.reference } else { part });
        parts.collect::<Vec<_>>().join("`")
    }
}

impl<'a> Diagnostics<'a> {
    pub fn new(path: &'a Path, text: &'a str, watched_files: &'a mut Vec<PathBuf>) -> Self {
        Self { path, text, watched_files, entries: Vec::new(), expansions: Vec::new() }
    }

    /// Resolves `path` against the directory of the config file.
    pub fn resolve_path(&self, path: &str) -> PathBuf {
        self.path.parent().unwrap_or(Path::new("")).join(path.trim())
    }

    /// Resolves `path`, and registers it so that a change to the file reloads the config.
    pub fn watch_file(&mut self, path: &str) -> PathBuf {
        let path = self.resolve_path(path);
        self.watched_files.push(path.clone());
        path
    }

    pub fn record_expansion(&mut self, span: Range<usize>, reference: &str, value: &str) {
        self.expansions.push(Expansion { span, reference: reference.into(), value: value.trim().into() });
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Records an error. If `span` is that of a value, the rendered message starts with the value's key path.
    pub fn report(&mut self, span: impl Into<Option<Range<usize>>>, message: impl Display) {
        self.entries.push(Diagnostic { span: span.into(), message: message.to_string() });
    }

    /// Applies `parser` to the trimmed `text`. Reports its error, which fails the load, and returns `None`.
    pub fn parse_value<T, E: Display>(
        &mut self,
        text: &SpannedString,
        parser: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        parser(text.trim()).map_err(|error| self.report(text.span(), error)).ok()
    }

    /// Like [`Self::parse_value`], and also returns `None` if the field is absent.
    pub fn parse_optional<T, E: Display>(
        &mut self,
        text: &Option<SpannedString>,
        parser: impl FnOnce(&str) -> Result<T, E>,
    ) -> Option<T> {
        self.parse_value(text.as_ref()?, parser)
    }

    pub fn into_error(mut self) -> ConfigError {
        self.entries.sort_by_key(|diagnostic| diagnostic.span.as_ref().map(|span| span.start));
        // Deserialization consumed the first tree. Parsing again keeps key paths off the cost of a successful load.
        let tree = DeTable::parse(self.text).map(|tree| tree.into_inner()).unwrap_or_default();
        let listed = self.entries.iter().take(MAX_LISTED_COUNT);
        let mut text = listed.map(|entry| self.render_diagnostic(entry, &tree)).collect::<Vec<_>>().join("\n\n");
        if self.entries.len() > MAX_LISTED_COUNT {
            let _ = write!(text, "\n\nand {} more", self.entries.len() - MAX_LISTED_COUNT);
        }
        ConfigError(text.strip_prefix("error: ").unwrap_or(&text).to_owned())
    }

    fn render_diagnostic(&self, diagnostic: &Diagnostic, tree: &DeTable<'_>) -> String {
        let path = self.path.display().to_string();
        let Some(span) = diagnostic.span.clone() else {
            return format!("error: {path}: {}", diagnostic.message);
        };
        let mut message = diagnostic.message.clone();
        // A value of up to 3 bytes would also match unrelated parts of the message.
        for expansion in self.expansions.iter().filter(|expansion| expansion.span == span && expansion.value.len() > 3)
        {
            message = expansion.redact_message(&message);
        }
        if let Some(setting) = find_setting(tree, &span) {
            message = format!("{}: {message}", setting.key_path);
        }
        let line_start = self.text[..self.text.floor_char_boundary(span.start)].rfind('\n').map_or(0, |end| end + 1);
        let (preceding_text, rest) = self.text.split_at(line_start);
        let line = redact_line(preceding_text, rest.lines().next().unwrap_or_default());
        let to_line_offset = |offset: usize| line.floor_char_boundary(offset.saturating_sub(line_start));
        let snippet = Snippet::source(&line)
            .line_start(preceding_text.matches('\n').count() + 1)
            .path(&path)
            .annotation(AnnotationKind::Primary.span(to_line_offset(span.start)..to_line_offset(span.end)));
        Renderer::plain().render(&[Level::ERROR.primary_title(message).element(snippet)])
    }
}

/// Suggests the one of `valid_names` that is within 2 edits of `unknown_name`, or else lists them.
pub(super) fn suggest_name<'a>(unknown_name: &str, valid_names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<_> = valid_names.into_iter().collect();
    let get_distance = |name: &str| strsim::damerau_levenshtein(&name.to_lowercase(), &unknown_name.to_lowercase());
    match names.iter().min_by_key(|name| get_distance(name)) {
        Some(name) if get_distance(name) <= 2 => format!("did you mean `{name}`?"),
        Some(_) => format!("use one of `{}`", names[..names.len().min(MAX_LISTED_COUNT)].join("`, `")),
        None => "none is defined".into(),
    }
}

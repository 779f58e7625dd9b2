//! Redacts a line of the config for display in an error.

/// Fields whose values are displayed. Any other value may be a secret, under a misspelled name or without one.
const PUBLIC_FIELDS: &str = "account after attempts auth batch burst by cache cert concurrency cost delay drain_delay \
    duration every exact expires format header id key_query limits listen max_body max_wait methods name on on_failure \
    origins path plan plans preset queue rate refund retry shadow shared stale threads time_zone timeout \
    trusted_proxies ttl upstream window \
    addresses cache_size connect_time direction header_size header_time held_bodies held_body idle_time keep \
    keep_daily keep_hourly max_jobs per_run stall_time table_size waiters waiters_per_caller";

const MAX_FIELD_NAME_LENGTH: usize = 24;

/// Removes the comment from `line`, and replaces each byte of a value with `*` unless it is public or a boolean.
/// `preceding_text` is the file up to `line`, in which a multi-line array may have started.
pub(super) fn redact_line(preceding_text: &str, line: &str) -> String {
    if let Some(header) = parse_table_header(line) {
        return header.to_owned();
    }
    let (mut redacted, mut is_shown, mut quote) = (String::new(), continues_public_list(preceding_text), None);
    let (mut rest, mut follows_name) = (line, false);
    while let Some(c) = rest.chars().next() {
        let starts_word = !redacted.ends_with(|c| is_name_character(c) || c == '*');
        if let Some((name, value)) = split_assignment(rest).filter(|_| quote.is_none() && starts_word && !follows_name)
        {
            redacted.push_str(&rest[..rest.len() - value.len()]);
            (rest, is_shown, follows_name) = (value, is_public(name), true);
            if let Some(after_boolean) = strip_boolean(value) {
                redacted.push_str(&value[..value.len() - after_boolean.len()]);
                (rest, follows_name) = (after_boolean, false);
            }
            continue;
        }
        match (c, quote) {
            ('#', None) => break,
            ('"' | '\'', None) => quote = Some(c),
            (_, Some(opening_quote)) if c == opening_quote && !line[..line.len() - rest.len()].ends_with('\\') => {
                quote = None
            }
            // This `=` does not follow a recognized field name, so its value is not known to be public.
            ('=', _) => is_shown = false,
            _ => {}
        }
        if is_shown || " \"'{}[],=".contains(c) {
            redacted.push(c);
        } else {
            redacted.extend(std::iter::repeat_n('*', c.len_utf8()));
        }
        follows_name &= c == ' ';
        rest = &rest[c.len_utf8()..];
    }
    redacted
}

/// Returns the text after `value`'s leading `true` or `false`, if that is the whole value.
fn strip_boolean(value: &str) -> Option<&str> {
    let rest = ["true", "false"].iter().find_map(|boolean| value.trim_start().strip_prefix(boolean))?;
    matches!(rest.trim_start().chars().next(), None | Some(',' | '}' | '#')).then_some(rest)
}

fn is_public(name: &str) -> bool {
    PUBLIC_FIELDS.split_whitespace().any(|public| public == name)
}

fn is_name_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

fn parse_table_header(line: &str) -> Option<&str> {
    let header = line.split('#').next()?;
    let name = header.trim().strip_prefix('[')?.trim_matches(['[', ']', ' ']);
    name.chars().all(is_name_character).then_some(header)
}

/// Splits `NAME = VALUE` at the start of `text`. Base64 padding is not treated as an assignment.
fn split_assignment(text: &str) -> Option<(&str, &str)> {
    let (name, rest) = text.split_at(text.find(|c| !is_name_character(c))?);
    let value = rest.trim_start().strip_prefix('=')?;
    let is_padding = rest.starts_with('=') && (value.is_empty() || value.starts_with('='));
    ((1..=MAX_FIELD_NAME_LENGTH).contains(&name.len()) && !is_padding).then_some((name, value))
}

fn continues_public_list(preceding_text: &str) -> bool {
    let mut lines = preceding_text.lines().rev().map(str::trim);
    let opening =
        lines.find(|line| !line.is_empty() && !line.starts_with(['"', '\'', '{', '#'])).and_then(split_assignment);
    opening.is_some_and(|(name, value)| is_public(name) && value.trim() == "[")
}

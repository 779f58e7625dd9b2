//! Validates `[[keys]]`.

use std::sync::Arc;

use ahash::{AHashMap, AHashSet};
use jiff::Timestamp;

use super::values::resolve_name;
use crate::config::diagnostic::Diagnostics;
use crate::config::serde_helpers::Spanned;
use crate::config::{Digest, KeyRecord, LoadMode, MAX_KEY_LIMITS, Plan, Secret, raw, validate_name};
use crate::ratelimit::{Rate, parse_timestamp};

pub(super) fn build_keys(
    raw: &[Spanned<raw::Key>],
    mode: LoadMode,
    plans: &AHashMap<Arc<str>, Plan>,
    diagnostics: &mut Diagnostics<'_>,
) -> Vec<KeyRecord> {
    let (mut ids, mut ids_by_digest) = (AHashSet::new(), AHashMap::new());
    let mut keys = Vec::with_capacity(raw.len());
    for raw in raw {
        let Some(key) = build_key(raw, mode, plans, diagnostics) else { continue };
        if !ids.insert(key.id.clone()) {
            diagnostics.report(raw.id.span(), format!("two keys have the id `{}`", key.id));
        } else if let Some(other_id) = ids_by_digest.insert(key.sha256, key.id.clone()) {
            diagnostics.report(raw.id.span(), format!("`{}` has the same secret as `{other_id}`", key.id));
        }
        keys.push(key);
    }
    keys
}

fn build_key(
    raw: &Spanned<raw::Key>,
    mode: LoadMode,
    plans: &AHashMap<Arc<str>, Plan>,
    diagnostics: &mut Diagnostics<'_>,
) -> Option<KeyRecord> {
    let build_name_parser = |field| move |text: &str| validate_name(field, text).map(str::to_owned);
    let sha256 = match (&raw.secret, &raw.sha256) {
        (Some(secret), None) => diagnostics.parse_value(secret, Secret::parse).map(|secret| secret.digest()),
        (None, Some(digest)) => diagnostics.parse_value(digest, str::parse),
        // A command must list the key and reserve its id even if the secret's variable is unset. `KeyRecord` requires a
        // digest, and a random one matches no secret.
        (None, None) if mode != LoadMode::Server => Some(Digest(rand::random())),
        _ => {
            diagnostics.report(raw.id.span(), "a key needs exactly one of `secret` and `sha256`");
            None
        }
    };
    let (plan, span) = raw.plan.as_ref().map_or(("default", raw.id.span()), |plan| (plan.trim(), plan.span()));
    let plan =
        resolve_name("plan", plan, plans.keys().map(|name| &**name)).map_err(|error| diagnostics.report(span, error));
    let account = diagnostics.parse_optional(&raw.account, build_name_parser("account"));
    if let Some(excess) = raw.limits.as_ref().and_then(|limits| limits.get(MAX_KEY_LIMITS)) {
        diagnostics.report(excess.span(), format!("a key has at most {MAX_KEY_LIMITS} `limits`"));
    }
    let normalize_rate = |text: &str| text.parse::<Rate>().map(|rate| rate.to_string().into());
    Some(KeyRecord {
        expires: diagnostics.parse_optional(&raw.expires, |text| parse_timestamp(text, None)),
        note: raw.note.as_deref().map(Box::from),
        limits: raw.limits.iter().flatten().filter_map(|text| diagnostics.parse_value(text, normalize_rate)).collect(),
        ..KeyRecord::new(
            &diagnostics.parse_value(&raw.id, build_name_parser("id"))?,
            sha256?,
            plan.ok()?,
            account.as_deref(),
            Timestamp::UNIX_EPOCH,
        )
    })
}

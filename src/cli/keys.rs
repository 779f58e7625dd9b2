//! The `keys` commands.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressStyle};

use super::args::KeyCommand;
use super::context::CommandContext;
use super::output::{Output, format_timestamp};
use crate::admission::LimitUsage;
use crate::config::read_text;
use crate::management::{ImportOptions, ImportSummary, IssuedKey, KeyDetail, KeyService, KeyUpdate, KeyView, NewKey};

/// A smaller file is imported too quickly for a progress bar to be readable.
const MIN_PROGRESS_BAR_BYTES: usize = 100_000;

pub(super) async fn run_command(context: &CommandContext, command: KeyCommand, out: &mut Output) -> Result<()> {
    let service = &context.create_key_service(context.load_bans().await?);
    match command {
        KeyCommand::Create { id, settings } => {
            print_secret(&service.create_key(NewKey::from_settings(id, settings)).await?, "Created", out)
        }
        KeyCommand::Rotate { id, grace } => {
            print_secret(&service.rotate_key(&id, grace.as_deref()).await?, "Rotated", out)
        }
        KeyCommand::List(filter) => {
            let header = ["id", "plan", "account", "status", "source", "expires", "note"];
            out.print_list(
                &service.list_keys(&filter, None, usize::MAX).await?.items,
                header,
                "No key was found. `tollgate keys create ID` creates a key.",
                format_key_row,
            )
        }
        KeyCommand::Show { id } => print_detail(&service.get_key_detail(&id).await?, out),
        KeyCommand::Update {
            update: KeyUpdate { plan: None, account: None, expires: None, note: None, limits: None },
            ..
        } => {
            bail!("there is nothing to change; pass --plan, --account, --expires, --note or --limit")
        }
        KeyCommand::Update { id, update } => {
            out.print_json_or_text(&service.update_key(&id, &update).await?, format_args!("Updated the key `{id}`."))
        }
        KeyCommand::Revoke { id } => {
            out.print_json_or_text(&service.revoke_key(&id).await?, format_args!("Revoked the key `{id}`."))
        }
        KeyCommand::Reset { id } => out.print_json_or_text(
            &service.reset_key(&id).await?,
            format_args!("Cleared the counters of the key `{id}` and of its account."),
        ),
        KeyCommand::Import { file, options } => import_keys(service, &file, &options, out).await,
    }
}

fn print_secret(issued: &IssuedKey, verb: &str, out: &mut Output) -> Result<()> {
    let IssuedKey { id, secret, plan } = issued;
    out.print_json_or_text(
        issued,
        format_args!("{verb} the key `{id}` on the plan `{plan}`. Its secret is shown only now:\n\n  {secret}\n"),
    )
}

fn format_status(key: &KeyView) -> String {
    format!("{:?}", key.status).to_lowercase()
}

fn format_key_row(key: &KeyView) -> [String; 7] {
    let expires = key.expires.map_or("never".into(), format_timestamp);
    [
        key.id.clone(),
        key.plan.clone(),
        key.account.clone(),
        format_status(key),
        key.source.into(),
        expires,
        key.note.clone().unwrap_or_default(),
    ]
}

fn print_detail(detail: &KeyDetail, out: &mut Output) -> Result<()> {
    if out.is_json {
        return out.print_json(detail);
    }
    let key = &detail.key;
    out.print_properties([
        ("id", Some(key.id.clone())),
        ("plan", Some(key.plan.clone())),
        ("account", Some(key.account.clone())),
        ("status", Some(format_status(key))),
        ("source", Some(key.source.into())),
        ("created", key.created.map(format_timestamp)),
        ("expires", key.expires.map(format_timestamp)),
        ("grace period until", key.grace_until.map(format_timestamp)),
        ("key limits", (!key.limits.is_empty()).then(|| key.limits.join(", "))),
        ("note", key.note.clone()),
    ])?;
    print_limit_usage(&detail.usage, out)
}

pub(super) fn print_limit_usage(usage: &[LimitUsage], out: &mut Output) -> Result<()> {
    out.print_line("")?;
    out.print_list(usage, ["limit", "quota", "remaining", "reset"], "No limit applies to this key.", |limit| {
        let reset = if limit.remaining < limit.limit { format_timestamp(limit.reset) } else { "-".into() };
        [limit.name.clone(), limit.description.clone(), limit.remaining.to_string(), reset]
    })
}

async fn import_keys(service: &KeyService, file: &Path, options: &ImportOptions, out: &mut Output) -> Result<()> {
    let text = read_text(file).map_err(|error| anyhow!(error))?;
    let importer = service.create_importer().await?;
    // The progress bar draws only on a terminal, and clears itself when dropped.
    let bar =
        if text.len() >= MIN_PROGRESS_BAR_BYTES { ProgressBar::new(text.len() as u64) } else { ProgressBar::hidden() };
    bar.set_style(ProgressStyle::with_template("checking  {wide_bar} {percent}%")?);
    let import = importer.validate_import(&text, options, &|byte_count| bar.set_position(byte_count));
    let import = import.with_context(|| file.display().to_string())?;
    drop(text);
    bar.set_style(ProgressStyle::with_template("importing {wide_bar} {human_pos}/{human_len}")?);
    bar.update(|state| {
        state.set_pos(0);
        state.set_len(import.get_row_count() as u64);
    });
    let summary = importer.import_keys(import, &|row_count| bar.inc(row_count)).await?;
    bar.finish_and_clear();
    out.print_json_or_text(&summary, format_args!("{}", format_import_summary(&summary)))
}

fn format_import_summary(ImportSummary { imported, revoked, expired, ignored_columns }: &ImportSummary) -> String {
    let noun = if *imported == 1 { "key" } else { "keys" };
    let counts = match revoked + expired {
        0 => String::new(),
        inactive_count => format!(": {} active, {revoked} revoked, {expired} expired", imported - inactive_count),
    };
    let ignored = match &ignored_columns[..] {
        [] => String::new(),
        names => format!(" These columns were ignored: {}.", names.join(", ").escape_debug()),
    };
    format!("Imported {imported} {noun}{counts}.{ignored}")
}

//! The `jobs` commands.

use std::io::Write;

use anyhow::Result;

use super::args::{JobCommand, JobSelection};
use super::context::CommandContext;
use super::output::{Output, format_timestamp};
use crate::management::{JobDetail, JobFilter, JobService, JobView};
use crate::store::JobState;

const PAGE_SIZE: usize = 1000;

pub(super) async fn run_command(context: &CommandContext, command: JobCommand, out: &mut Output) -> Result<()> {
    let service = &context.create_job_service();
    match command {
        JobCommand::List(filter) => list_jobs(service, &filter, out).await,
        JobCommand::Show { id } => print_job(&service.get_job_detail(&id).await?, out),
        JobCommand::Retry { selection, force } => retry_jobs(service, &selection, force, out).await,
        JobCommand::Drop(selection) => {
            let mut dropped_jobs = Vec::new();
            for id in list_selected_ids(service, selection).await? {
                dropped_jobs.push(service.drop_job(&id).await?);
            }
            out.print_json_or_text(&dropped_jobs, format_args!("Dropped: {}.", format_job_count(dropped_jobs.len())))
        }
    }
}

/// Skipped jobs are reported on stderr, so that `--json` prints only the queued jobs.
async fn retry_jobs(service: &JobService, selection: &JobSelection, force: bool, out: &mut Output) -> Result<()> {
    let (queued_jobs, skip_reasons) = if selection.failed {
        service.retry_failed_jobs(force).await?
    } else {
        (service.retry_jobs(&selection.ids, force).await?, Vec::new())
    };
    for reason in &skip_reasons {
        writeln!(std::io::stderr(), "skipped: {reason}")?;
    }
    let mut summary = format!("Requeued: {}.", format_job_count(queued_jobs.len()));
    if !skip_reasons.is_empty() {
        summary += &format!(" Skipped: {}.", format_job_count(skip_reasons.len()));
    }
    out.print_json_or_text(&queued_jobs, summary)
}

fn format_job_count(count: usize) -> String {
    format!("{count} {}", if count == 1 { "job" } else { "jobs" })
}

async fn list_selected_ids(
    service: &JobService,
    JobSelection { mut ids, failed }: JobSelection,
) -> Result<Vec<String>> {
    if failed {
        let filter = JobFilter { queue: None, state: Some(JobState::Failed) };
        for_each_page(service, &filter, |jobs| {
            ids.extend(jobs.into_iter().map(|job| job.id));
            Ok(())
        })
        .await?;
    }
    Ok(ids)
}

async fn for_each_page(
    service: &JobService,
    filter: &JobFilter,
    mut on_page: impl FnMut(Vec<JobView>) -> Result<()>,
) -> Result<()> {
    let mut after = None;
    loop {
        let page = service.list_jobs(filter, after.as_deref(), PAGE_SIZE).await?;
        on_page(page.items)?;
        after = page.next;
        if after.is_none() {
            return Ok(());
        }
    }
}

async fn list_jobs(service: &JobService, filter: &JobFilter, out: &mut Output) -> Result<()> {
    let mut table_jobs = Vec::new();
    for_each_page(service, filter, |jobs| {
        if out.is_json {
            return out.print_json_items(&jobs);
        }
        table_jobs.extend(jobs);
        Ok(())
    })
    .await?;
    out.print_list(
        &table_jobs,
        ["id", "queue", "state", "created", "key", "attempts", "error"],
        "No job matches the filter.",
        |job| {
            let (key, error) = (job.key.clone().unwrap_or_default(), job.error.clone().unwrap_or_default());
            [
                job.id.clone(),
                job.queue.clone(),
                job.state.as_str().into(),
                format_timestamp(job.created),
                key,
                job.attempts.to_string(),
                error,
            ]
        },
    )
}

fn print_job(detail: &JobDetail, out: &mut Output) -> Result<()> {
    if out.is_json {
        return out.print_json(detail);
    }
    let JobDetail { job, body, response } = detail;
    out.print_properties([
        ("id", Some(job.id.clone())),
        ("queue", Some(job.queue.clone())),
        ("state", Some(job.state.as_str().into())),
        ("error", job.error.clone()),
        ("created", Some(format_timestamp(job.created))),
        ("key", job.key.clone()),
        ("attempts", Some(job.attempts.to_string())),
        ("request", Some(format!("{} {}", job.method, job.target))),
        ("body", Some(body.clone()).filter(|body| !body.is_empty())),
        ("response", response.as_ref().map(|response| format!("{} {}", response.status, response.body))),
    ])
}

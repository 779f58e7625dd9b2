//! Jobs in Redis; `jobs.lua` documents the keys. Concurrent calls share a connection, and therefore one fsync of the
//! append-only file.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use async_trait::async_trait;
use redis::{FromRedisValue, ToRedisArgs};

use super::client::Script;
use super::store::{COMMAND_TIMEOUT, RedisStore};
use crate::ratelimit::UnixMicros;
use crate::store::job_store::parse_state;
use crate::store::{AddResult, Job, JobChange, JobState, JobStore, LeaseResult, QueueDepth, Result};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("jobs.lua")));

/// In the order in which `jobs.lua` unpacks them.
const KEY_NAMES: [&str; 10] = [
    "meta",
    "jobs:places",
    "jobs:requests",
    "jobs:progress",
    "jobs:bodies",
    "jobs:order",
    "jobs:depths",
    "jobs:expiries",
    "jobs:leaders",
    "jobs:ids",
];

/// The reply of `read_job` in `jobs.lua`: id, position, request, progress and body.
type JobReply = (String, String, String, String, Vec<u8>);

impl RedisStore {
    async fn run_job_procedure<T: FromRedisValue>(&self, arguments: impl ToRedisArgs + Sync) -> Result<T> {
        self.job_client.eval(&SCRIPT, &KEY_NAMES.map(|name| self.build_key(name)), arguments, COMMAND_TIMEOUT).await
    }
}

#[async_trait]
impl JobStore for RedisStore {
    async fn add(&self, job: &Job, max_jobs: u64) -> Result<AddResult> {
        let (request, progress) = (serde_json::to_string(&job.request)?, serde_json::to_string(&job.progress)?);
        let arguments = ("add", &*job.id, &*job.queue, request, progress, &*job.body, max_jobs);
        let (result, id): (String, String) = self.run_job_procedure(arguments).await?;
        Ok(match result.as_str() {
            "new" => AddResult::New,
            "existing" => AddResult::Existing(id.into()),
            _ => AddResult::Full,
        })
    }

    async fn get_job(&self, id: &str) -> Result<Option<Job>> {
        self.run_job_procedure::<Option<JobReply>>(("get_job", id)).await?.map(parse_job).transpose()
    }

    async fn list(&self, queue: &str, state: JobState, after_number: i64, limit: usize) -> Result<Vec<Job>> {
        let first_number = format!("{:016}", after_number.clamp(0, 1 << 52) + 1);
        self.run_job_procedure::<Vec<JobReply>>(("list", queue, state.as_str(), first_number, limit))
            .await?
            .into_iter()
            .map(parse_job)
            .collect()
    }

    async fn acquire_lease(
        &self,
        queue: &str,
        holder: &str,
        now: UnixMicros,
        expires_at: UnixMicros,
    ) -> Result<LeaseResult> {
        Ok(
            match self
                .run_job_procedure::<String>(("acquire_lease", queue, holder, now.as_micros(), expires_at.as_micros()))
                .await?
                .as_str()
            {
                "acquired" => LeaseResult::Acquired,
                "renewed" => LeaseResult::Renewed,
                _ => LeaseResult::HeldByOther,
            },
        )
    }

    async fn apply_changes(&self, queue: &str, holder: Option<&str>, changes: &[JobChange]) -> Result<bool> {
        let mut values = Vec::new();
        for change in changes {
            let expires = change.expires.map(|expiry| expiry.as_micros().to_string()).unwrap_or_default();
            values.push((
                &*change.id,
                change.from.as_str(),
                change.to.as_str(),
                serde_json::to_string(&change.progress)?,
                expires,
            ));
        }
        self.run_job_procedure(("apply_changes", queue, holder.unwrap_or_default(), values)).await
    }

    async fn remove(&self, job: &Job) -> Result<bool> {
        self.run_job_procedure(("remove", &*job.id, job.state.as_str())).await
    }

    async fn list_depths(&self) -> Result<Vec<QueueDepth>> {
        let depths_key = self.build_key("jobs:depths");
        let fields: Vec<(String, u64)> =
            self.job_client.call(redis::cmd("HGETALL").arg(&depths_key), &depths_key, COMMAND_TIMEOUT).await?;
        let mut depths = BTreeMap::<_, [u64; 5]>::new();
        for (field, jobs) in &fields {
            let (queue, state) = field.split_once('\n').unwrap_or_default();
            depths.entry(queue).or_default()[parse_state(state)? as usize] = *jobs;
        }
        Ok(depths.into_iter().map(|(queue, jobs)| QueueDepth { queue: queue.into(), jobs }).collect())
    }

    async fn list_expired(&self, now: UnixMicros, limit: usize) -> Result<Vec<Job>> {
        self.run_job_procedure::<Vec<JobReply>>(("list_expired", now.as_micros(), limit))
            .await?
            .into_iter()
            .map(parse_job)
            .collect()
    }

    async fn expire(&self, now: UnixMicros) -> Result<()> {
        while self.run_job_procedure::<usize>(("expire", now.as_micros())).await? > 0 {}
        Ok(())
    }
}

fn parse_job((id, position, request, progress, body): JobReply) -> Result<Job> {
    let mut parts = position.split('\n');
    let mut next_part = || parts.next().unwrap_or_default();
    Ok(Job {
        id: id.into(),
        queue: next_part().into(),
        state: parse_state(next_part())?,
        number: serde_json::from_str(next_part().trim_start_matches('0'))?,
        request: serde_json::from_str(&request)?,
        progress: serde_json::from_str(&progress)?,
        body: body.into(),
    })
}

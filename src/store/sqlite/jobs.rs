//! Jobs in SQLite.

use async_trait::async_trait;
use rusqlite::{Connection, OptionalExtension, Row, params};

use super::SqliteStore;
use crate::ratelimit::UnixMicros;
use crate::store::job_store::parse_state;
use crate::store::{
    AddResult, Job, JobChange, JobProgress, JobResponse, JobState, JobStore, LeaseResult, QueueDepth, Result,
    StoreError,
};

/// The number of expired jobs that one write deletes, so that new jobs are not blocked for long.
const EXPIRY_BATCH_SIZE: usize = 2000;

#[async_trait]
impl JobStore for SqliteStore {
    async fn add(&self, job: &Job, max_jobs: u64) -> Result<AddResult> {
        let (request, progress) = (serde_json::to_string(&job.request)?, serde_json::to_string(&job.progress)?);
        let (id, queue, body) = (job.id.clone(), job.queue.clone(), job.body.clone());
        let id_prefix = job.get_id_prefix().to_owned();
        let disk_reserve = self.database.disk_reserve.clone();
        let add = self.database.write(move |connection| {
            // Ids are hexadecimal, so `~` sorts after every suffix.
            let mut select_by_prefix =
                connection.prepare_cached("SELECT id FROM jobs WHERE id >= ?1 AND id < ?1 || '~'")?;
            if let Some(existing_id) = select_by_prefix.query_row([&id_prefix], |row| row.get(0)).optional()? {
                return Ok(AddResult::Existing(existing_id));
            }
            let mut select_depth =
                connection.prepare_cached("SELECT total(jobs) FROM depths WHERE queue = ? AND state != 'done'")?;
            if select_depth.query_one([&*queue], |row| row.get::<_, f64>(0))? >= max_jobs as f64 {
                return Ok(AddResult::Full);
            }
            if !disk_reserve.has_capacity(connection, request.len() + body.len())? {
                return Err(StoreError::Unavailable("the disk of data_dir is nearly full".into()));
            }
            disk_reserve.allocate();
            let mut insert = connection.prepare_cached("INSERT INTO jobs VALUES (NULL, ?, ?, 'queued', ?, ?, NULL)")?;
            let number = insert.insert([&*id, &*queue, &request, &progress])?;
            connection.prepare_cached("INSERT INTO job_bodies VALUES (?, ?)")?.execute(params![number, &*body])?;
            Ok(AddResult::New)
        });
        add.await
    }

    async fn get_job(&self, id: &str) -> Result<Option<Job>> {
        let id = id.to_owned();
        let read = self.database.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT number, id, queue, state, request, progress, body FROM jobs
                 LEFT JOIN job_bodies USING (number) WHERE id = ?",
            )?;
            select.query_and_then([id], parse_job_row)?.next().transpose()
        });
        read.await
    }

    async fn list(&self, queue: &str, state: JobState, after_number: i64, limit: usize) -> Result<Vec<Job>> {
        let queue = queue.to_owned();
        let read = self.database.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT number, id, queue, state, request, progress, NULL FROM jobs
                 WHERE queue = ? AND state = ? AND number > ? ORDER BY number LIMIT ?",
            )?;
            select.query_and_then(params![queue, state.as_str(), after_number, limit as i64], parse_job_row)?.collect()
        });
        read.await
    }

    /// Always succeeds: only one server uses this store, so any previous holder has exited.
    async fn acquire_lease(&self, queue: &str, holder: &str, _: UnixMicros, _: UnixMicros) -> Result<LeaseResult> {
        let (queue, holder) = (queue.to_owned(), holder.to_owned());
        let write = self.database.write(move |connection| {
            let mut upsert = connection.prepare_cached(
                "INSERT INTO leaders VALUES (?1, ?2) ON CONFLICT DO UPDATE SET holder = ?2 WHERE holder != ?2",
            )?;
            Ok(if upsert.execute([queue, holder])? == 0 { LeaseResult::Renewed } else { LeaseResult::Acquired })
        });
        write.await
    }

    async fn apply_changes(&self, queue: &str, holder: Option<&str>, changes: &[JobChange]) -> Result<bool> {
        let (queue, holder, changes) = (queue.to_owned(), holder.map(str::to_owned), changes.to_vec());
        let disk_reserve = self.database.disk_reserve.clone();
        let write = self.database.write(move |connection| {
            let mut select_leader =
                connection.prepare_cached("SELECT 1 FROM leaders WHERE queue = ? AND holder = ?")?;
            if holder.is_some() && !select_leader.exists(params![queue, holder])? {
                return Ok(false);
            }
            for change in &changes {
                if read_job_state(connection, &change.id)? != Some(change.from) {
                    return Ok(false);
                }
            }
            let mut update =
                connection.prepare_cached("UPDATE jobs SET state = ?, progress = ?, expires = ? WHERE id = ?")?;
            for change in &changes {
                let mut progress = serde_json::to_string(&change.progress)?;
                // Response bodies would fill the space that the rest of the queue needs to drain.
                if let Some(JobResponse { status, .. }) = change.progress.response
                    && !disk_reserve.has_capacity(connection, progress.len())?
                {
                    let response = Some(JobResponse { status, body: serde_json::Value::Null });
                    progress = serde_json::to_string(&JobProgress { response, ..change.progress.clone() })?;
                }
                update.execute(params![
                    change.to.as_str(),
                    progress,
                    change.expires.map(UnixMicros::as_micros),
                    &*change.id
                ])?;
            }
            Ok(true)
        });
        write.await
    }

    async fn remove(&self, job: &Job) -> Result<bool> {
        let (id, state) = (job.id.clone(), job.state);
        let remove = move |connection: &Connection| {
            Ok(connection.execute("DELETE FROM jobs WHERE id = ? AND state = ?", [&*id, state.as_str()])? > 0)
        };
        self.database.write(remove).await
    }

    async fn list_depths(&self) -> Result<Vec<QueueDepth>> {
        let read = self.database.read(|connection| {
            let mut select =
                connection.prepare_cached("SELECT queue, state, jobs FROM depths WHERE jobs > 0 ORDER BY queue")?;
            let (mut rows, mut depths) = (select.query([])?, Vec::<QueueDepth>::new());
            while let Some(row) = rows.next()? {
                let queue = row.get(0)?;
                let mut depth =
                    depths.pop_if(|depth| depth.queue == queue).unwrap_or(QueueDepth { queue, jobs: [0; 5] });
                depth.jobs[parse_state(&row.get::<_, String>(1)?)? as usize] = row.get::<_, i64>(2)? as u64;
                depths.push(depth);
            }
            Ok(depths)
        });
        read.await
    }

    async fn list_expired(&self, now: UnixMicros, limit: usize) -> Result<Vec<Job>> {
        let read = self.database.read(move |connection| {
            let mut select = connection.prepare_cached(
                "SELECT number, id, queue, state, request, progress, NULL FROM jobs WHERE expires <= ? LIMIT ?",
            )?;
            select.query_and_then([now.as_micros(), limit as i64], parse_job_row)?.collect()
        });
        read.await
    }

    async fn expire(&self, now: UnixMicros) -> Result<()> {
        let delete_batch = move |connection: &Connection| {
            let mut delete = connection.prepare_cached(
                "DELETE FROM jobs WHERE number IN (SELECT number FROM jobs WHERE expires <= ? LIMIT ?)",
            )?;
            Ok(delete.execute([now.as_micros(), EXPIRY_BATCH_SIZE as i64])?)
        };
        while self.database.write(delete_batch).await? == EXPIRY_BATCH_SIZE {}
        Ok(())
    }
}

fn read_job_state(connection: &Connection, id: &str) -> Result<Option<JobState>> {
    let mut select = connection.prepare_cached("SELECT state FROM jobs WHERE id = ?")?;
    select.query_row([id], |row| row.get::<_, String>(0)).optional()?.as_deref().map(parse_state).transpose()
}

fn parse_job_row(row: &Row<'_>) -> Result<Job> {
    Ok(Job {
        number: row.get(0)?,
        id: row.get(1)?,
        queue: row.get(2)?,
        state: parse_state(&row.get::<_, String>(3)?)?,
        request: serde_json::from_str(&row.get::<_, String>(4)?)?,
        progress: serde_json::from_str(&row.get::<_, String>(5)?)?,
        body: row.get::<_, Option<Vec<u8>>>(6)?.unwrap_or_default().into(),
    })
}

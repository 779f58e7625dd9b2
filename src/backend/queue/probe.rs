//! Chooses the probe: the later job that is least likely to depend on the jobs that it overtakes. Pure.

use ahash::AHashSet;
use percent_encoding::percent_decode_str;
use serde_json::{Map, Value};

use super::resource::{Resources, is_update};
use crate::store::Job;

/// How a job relates to an earlier job, in increasing order of the risk of reordering them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Dependency {
    Independent,
    /// Both are PATCH requests to one resource, and they have no field in common.
    Commutative,
    /// It updates a resource that the earlier job may create.
    Possible,
    /// Both write the same resource.
    Conflicting,
}

/// The circuit breaker's permission to send one job ahead of the suspect, which is the first queued job.
#[derive(Clone, Copy)]
pub(super) struct ProbePermit {
    pub suspect_number: i64,
    /// The highest dependency on the suspect that the probe may have.
    pub max_dependency: Dependency,
    /// True if the probe would not directly follow the suspect's failure, so the two results are not comparable.
    pub is_stale: bool,
    /// True if the suspect has failed both before and after a successful probe.
    pub is_suspect_isolated: bool,
    /// The highest number of a job that failed as a probe.
    pub max_failed_number: i64,
    /// The number of the job that most recently failed, or was skipped, as a probe.
    pub last_failed_number: i64,
}

/// Summarizes the jobs that a probe would overtake.
#[derive(Default)]
struct EarlierJobs {
    written: AHashSet<u64>,
    protected: AHashSet<u64>,
    has_create: bool,
}

/// Finds the best probe among the queued jobs, which are added in FIFO order.
///
/// A probe can depend only on the suspect. It is always independent of every other job that it overtakes.
pub(super) struct ProbeSearch {
    permit: ProbePermit,
    suspect: EarlierJobs,
    skipped_jobs: EarlierJobs,
    best: Option<(Priority, Job, Dependency)>,
}

/// Lower is better: whether the job has failed as a probe, whether it has in the current round-robin cycle over such
/// jobs, and whether it depends on the suspect.
type Priority = (bool, bool, bool);

impl EarlierJobs {
    fn add_job(&mut self, job: &Job, resources: Resources) {
        self.written.extend(resources.written);
        self.protected.extend(resources.protected);
        self.has_create |= !is_update(&job.request.method);
    }

    fn get_dependency(&self, job: &Job, resources: &Resources) -> Dependency {
        if resources.written.iter().any(|resource| self.protected.contains(resource))
            || resources.protected.iter().any(|resource| self.written.contains(resource))
        {
            Dependency::Conflicting
        } else if self.has_create && is_update(&job.request.method) {
            Dependency::Possible
        } else {
            Dependency::Independent
        }
    }
}

impl ProbeSearch {
    pub fn new(suspect_job: &Job, permit: ProbePermit) -> Self {
        let mut suspect = EarlierJobs::default();
        suspect.add_job(suspect_job, Resources::from_job(suspect_job));
        Self { permit, suspect, skipped_jobs: EarlierJobs::default(), best: None }
    }

    pub fn add_job(&mut self, job: Job) {
        let (permit, resources) = (self.permit, Resources::from_job(&job));
        let dependency = self.suspect.get_dependency(&job, &resources);
        let (is_dependent, has_failed) =
            (dependency != Dependency::Independent, job.number <= permit.max_failed_number);
        let is_eligible = self.skipped_jobs.get_dependency(&job, &resources) == Dependency::Independent
            && (!is_dependent || permit.max_dependency != Dependency::Independent)
            && !(has_failed && permit.is_stale);
        self.skipped_jobs.add_job(&job, resources);
        // A dependent job ranks with the failed ones if the permit may not cover it, so that it cannot displace them.
        let is_uncertain = is_dependent && permit.max_dependency < Dependency::Conflicting;
        let priority = (has_failed || is_uncertain, job.number <= permit.last_failed_number, is_dependent);
        if is_eligible && self.best.as_ref().is_none_or(|(best_priority, ..)| priority < *best_priority) {
            self.best = Some((priority, job, dependency));
        }
    }

    /// Returns true if no later job can be a better probe.
    pub fn is_complete(&self) -> bool {
        self.best.as_ref().is_some_and(|(priority, ..)| *priority == Priority::default())
    }

    /// Returns the probe and its dependency on the suspect, which [`refine_dependency`] can still change.
    pub fn finish(self) -> Option<(Job, Dependency)> {
        self.best.map(|(_, job, dependency)| (job, dependency))
    }
}

/// Corrects `dependency`, which was derived from methods and targets, with the bodies of `earlier` and `later`.
pub(super) fn refine_dependency(dependency: Dependency, earlier: &Job, later: &Job) -> Dependency {
    let parse_patch = |job: &Job| serde_json::from_slice(&job.body).ok().filter(|_| job.request.method == "PATCH");
    match (dependency, parse_patch(earlier), parse_patch(later)) {
        (Dependency::Conflicting, Some(left), Some(right)) if are_fields_disjoint(&left, &right) => {
            Dependency::Commutative
        }
        (Dependency::Possible, ..) if contains_target_id(&earlier.body, &later.request.target) => {
            Dependency::Conflicting
        }
        _ => dependency,
    }
}

/// Descends only into `fields`, the envelope of a record. An upstream may replace any other nested object entirely.
fn are_fields_disjoint(left: &Map<String, Value>, right: &Map<String, Value>) -> bool {
    left.iter().all(|(name, value)| match (value, right.get(name)) {
        (_, None) => true,
        (Value::Object(left), Some(Value::Object(right))) => name == "fields" && are_fields_disjoint(left, right),
        _ => false,
    })
}

/// Returns true if `body` contains the last path segment or a query value of `target`. A client can address a
/// resource whose create is still queued only by an id that the client put in that create.
fn contains_target_id(body: &[u8], target: &str) -> bool {
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let segment = percent_decode_str(path.trim_end_matches('/').rsplit('/').next().unwrap_or_default());
    let mut ids =
        url::form_urlencoded::parse(query.as_bytes()).map(|(_, value)| value).chain([segment.decode_utf8_lossy()]);
    ids.any(|id| !id.is_empty() && memchr::memmem::find(body, id.as_bytes()).is_some())
}

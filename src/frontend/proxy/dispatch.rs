//! Passes an admitted request to its backend: a table, a queue, the cache, the upstream or a built-in endpoint.

use std::pin::pin;
use std::sync::Arc;

use http::Method;
use http::header::ACCEPT_ENCODING;

use super::admitted_request::AdmittedRequest;
use super::context::RequestContext;
use super::session::DownstreamSession;
use super::upstream_request::build_upstream_request;
use super::validation::{Target, list_header_items};
use super::{builtin_endpoints, cors, error_response};
use crate::admission::{AccessMonitor, AdmissionReport, BackendOutcome, Destination, Permit, method_override};
use crate::backend::airtable::{self, Presentation, Query};
use crate::backend::cache;
use crate::backend::queue::Submission;
use crate::config::{CachePolicy, QueuePolicy, Route, TableSource};
use crate::error::{ProxyError, Rejection};
use crate::limiter::WaiterLimits;
use crate::telemetry::requests::CacheResult;
use crate::upstream::{AttemptError, BufferedBody, Response, UpstreamRequest};

/// The longest body that is buffered for an unmanaged upstream, so that an idempotent request can be sent again if the
/// upstream has closed an idle connection.
const MAX_REPLAYED_BODY_SIZE: usize = 64 << 10;

/// A result, and whether the request was served or may have reached the upstream.
type BackendResult = (Result<Response, ProxyError>, bool);

/// An admitted request and what admission determined about it.
pub(super) struct BackendCall<'a> {
    pub context: &'a RequestContext<'a>,
    pub report: &'a AdmissionReport<'a>,
    pub permit: &'a Permit<'a>,
    pub monitor: AccessMonitor<'a>,
    /// The parsed query for an `airtable` route.
    pub table_query: Option<&'a Query>,
}

impl BackendCall<'_> {
    pub async fn run(&self, session: &mut DownstreamSession<'_>) -> (Result<Response, ProxyError>, BackendOutcome) {
        let (context, principal) = (self.context, &self.report.principal);
        let (result, is_served) = match self.permit.destination {
            Destination::Route(route) => {
                let revocation = session.revocation;
                let mut call = pin!(self.call_route(session, route));
                match self.monitor.run_until_revoked(call.as_mut()).await {
                    Ok(output) => output,
                    // Dropping `call` would lose whether a write reached the upstream, and so its cache invalidation.
                    Err(rejection) => {
                        revocation.set_rejection(remove_retry_after(rejection));
                        call.await
                    }
                }
            }
            Destination::UpstreamPreflight(route) => {
                convert_attempt_result(Box::pin(self.forward_preflight(session, route)).await)
            }
            Destination::LocalPreflight => (Ok(cors::build_preflight_response(session.get_head())), true),
            Destination::Usage => {
                convert_local_result(Box::pin(builtin_endpoints::get_usage(context, principal)).await)
            }
            Destination::Job => {
                let path = Target::from_head(session.get_head()).path;
                convert_local_result(Box::pin(builtin_endpoints::get_job(context, principal, path)).await)
            }
        };
        let status = result.as_ref().map_or_else(error_response::get_status, |response| response.status);
        let is_caused_by_client = result.as_ref().is_err_and(ProxyError::is_caused_by_client);
        let keeps_charge =
            is_caused_by_client && session.body.form_scanner.as_ref().is_some_and(|scanner| scanner.is_decompressing());
        (result, BackendOutcome { status, is_served, is_caused_by_client, keeps_charge })
    }

    async fn call_route(&self, session: &mut DownstreamSession<'_>, route: &Arc<Route>) -> BackendResult {
        if let (Some(source), Some(policy), Some(query)) = (&route.table, route.cache, self.table_query) {
            return convert_local_result(Box::pin(self.read_table(session, route, source, policy, query)).await);
        }
        let request = build_upstream_request(self.context, &self.report.principal, session, route);
        // In shadow mode the upstream checks keys, so neither the cache nor a queue may respond to an unverified client.
        let must_reach_upstream = self.report.is_unverified() && !route.upstream.has_credentials();
        convert_attempt_result(match (route.queue, route.cache) {
            (Some(policy), _) if !must_reach_upstream && !request.is_read() => {
                let result = Box::pin(self.enqueue_job(session, route, policy, request)).await;
                return result.map_or_else(|error| (Err(error), false), |(response, is_new)| (Ok(response), is_new));
            }
            (_, Some(policy)) if !must_reach_upstream && is_cacheable(&request, session) => {
                self.read_through_cache(session, route, policy, request).await
            }
            _ => self.send_upstream(session, route, &request).await,
        })
    }

    async fn send_upstream(
        &self,
        session: &mut DownstreamSession<'_>,
        route: &Route,
        request: &UpstreamRequest,
    ) -> Result<Response, AttemptError> {
        let worker = self.context.worker;
        session.body.set_replay_limit(match (request.upstream.is_managed, request.method.is_idempotent()) {
            (true, _) => session.caps.held_body,
            (false, true) => MAX_REPLAYED_BODY_SIZE,
            (false, false) => 0,
        });
        let record_attempt = |result: &Result<Response, AttemptError>| {
            worker.shared.cache.invalidation_index.record_attempt(request, result)
        };
        let mut source = AdmittedRequest { session, context: self.context, monitor: &self.monitor, route };
        let mut result =
            worker.upstream_client.send_observed(request, &mut source, self.get_waiter_limits(), record_attempt).await;
        session.body.disable_replay();
        if let (Ok(response), Some(_)) = (&mut result, route.cache) {
            let cache_status = if request.is_read() { "tollgate; fwd=bypass" } else { "tollgate; fwd=method" };
            response.headers.add("Cache-Status", cache_status);
        }
        result
    }

    async fn read_through_cache(
        &self,
        session: &mut DownstreamSession<'_>,
        route: &Route,
        policy: CachePolicy,
        request: UpstreamRequest,
    ) -> Result<Response, AttemptError> {
        let (worker, principal, caps) =
            (self.context.worker, &self.report.principal, &self.context.snapshot.config.caps);
        let body = if request.method == Method::POST { Some(Box::pin(session.buffer_body()).await?) } else { None };
        let key_id = principal.get_key_id().map(|id| &**id);
        let user_identity = (!policy.shared).then(|| cache::hash_user_identity(key_id, &request.headers));
        let read =
            cache::Read { request, body, policy, subject: principal.get_subject().get_subject_id(), user_identity };
        let mut source = AdmittedRequest { session, context: self.context, monitor: &self.monitor, route };
        let (response, result) = worker.shared.cache.read(&worker.upstream_client, read, caps, &mut source).await?;
        self.record_cache_read(route, result);
        Ok(response)
    }

    async fn read_table(
        &self,
        session: &mut DownstreamSession<'_>,
        route: &Arc<Route>,
        source: &TableSource,
        policy: CachePolicy,
        query: &Query,
    ) -> Result<Response, ProxyError> {
        let worker = self.context.worker;
        let presentation = Presentation {
            consumed: self.permit.get_consumed_quota(),
            accepts_gzip: list_header_items(session.get_head(), ACCEPT_ENCODING).any(accepts_gzip),
        };
        let read = airtable::Read {
            snapshot: self.context.snapshot,
            route,
            source,
            policy,
            client: &worker.upstream_client,
            cache: &worker.shared.cache,
            waiting: self.get_waiter_limits(),
        };
        let (response, result) = worker.shared.tables.read(read, query, presentation, session).await?;
        self.record_cache_read(route, result);
        Ok(response)
    }

    /// Returns the response and whether the job is new. A repeated `Idempotency-Key` creates none.
    async fn enqueue_job(
        &self,
        session: &mut DownstreamSession<'_>,
        route: &Route,
        policy: QueuePolicy,
        request: UpstreamRequest,
    ) -> Result<(Response, bool), ProxyError> {
        let (worker, principal) = (self.context.worker, &self.report.principal);
        let submission = Submission {
            route,
            policy,
            request,
            body: session.buffer_body().await?,
            key: principal.key.clone(),
            usage: &worker.usage_buffer,
            subject: principal.get_subject().get_subject_id(),
        };
        Ok(worker.shared.queues.accept(submission, &self.context.snapshot.config).await?)
    }

    async fn forward_preflight(
        &self,
        session: &mut DownstreamSession<'_>,
        route: &Route,
    ) -> Result<Response, AttemptError> {
        let mut request = build_upstream_request(self.context, &self.report.principal, session, route);
        // A preflight request needs no key, so the upstream must not treat it as any other method.
        method_override::remove_overrides(&mut request.headers, &mut request.target);
        self.context.worker.upstream_client.send(&request, &mut BufferedBody::default(), self.get_waiter_limits()).await
    }

    fn get_waiter_limits(&self) -> WaiterLimits<'_> {
        self.report.principal.get_waiter_limits(&self.context.snapshot.config.caps)
    }

    fn record_cache_read(&self, route: &Route, result: CacheResult) {
        self.context.snapshot.metrics.record_cache_read(route, result);
        self.context.worker.usage_buffer.record_cache_read(result != CacheResult::Miss);
    }
}

fn convert_attempt_result(result: Result<Response, AttemptError>) -> BackendResult {
    let is_served = result.as_ref().map_or_else(|failure| failure.maybe_sent, |_| true);
    (result.map_err(|failure| failure.error), is_served)
}

fn convert_local_result(result: Result<Response, impl Into<ProxyError>>) -> BackendResult {
    let is_served = result.is_ok();
    (result.map_err(Into::into), is_served)
}

/// Clients repeat a request after its `Retry-After`, which is unsafe once the upstream may have received it.
fn remove_retry_after(rejection: Rejection) -> Rejection {
    match rejection {
        Rejection::Banned { .. } => Rejection::Banned { wait: None },
        other => other,
    }
}

fn is_cacheable(request: &UpstreamRequest, session: &DownstreamSession<'_>) -> bool {
    match request.method {
        // The cache key of a GET does not include its body, but some servers read one.
        Method::GET | Method::HEAD => {
            session.body.is_empty() && !request.is_websocket && !session.header_presence.range
        }
        Method::POST => request.is_read(),
        _ => false,
    }
}

/// Whether `item` of an `Accept-Encoding` list is `gzip` with a weight other than 0.
fn accepts_gzip(item: &[u8]) -> bool {
    let text = str::from_utf8(item).unwrap_or_default();
    let (coding, weight) = text.split_once(';').unwrap_or((text, ""));
    let weight = weight.split_once('=').and_then(|(_, weight)| weight.trim().parse::<f32>().ok());
    coding.trim().eq_ignore_ascii_case("gzip") && weight != Some(0.0)
}

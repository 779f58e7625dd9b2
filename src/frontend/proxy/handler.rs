//! The request pipeline: validate, admit, call the backend, write the response, settle the permit, record.

use std::pin::pin;
use std::sync::Arc;

use pingora_http::RequestHeader;

use super::context::RequestContext;
use super::dispatch::BackendCall;
use super::pending_request::PendingProxyRequest;
use super::request_record::RequestRecord;
use super::response_writer::{finish_response, write_response};
use super::session::{ConnectionAction, DownstreamSession};
use super::validation::Target;
use super::worker::Worker;
use super::{builtin_endpoints, cors, error_response};
use crate::admission::{AdmissionReport, ConfigSnapshot, Destination, Permit, RequestKind, Verdict, WaitState};
use crate::error::{DownstreamError, ProxyError, Rejection};
use crate::http::{HeaderBlock, is_rate_limit_header};
use crate::upstream::Response;

pub(super) async fn handle_request(
    worker: &Worker,
    snapshot: &Arc<ConfigSnapshot>,
    session: &mut DownstreamSession<'_>,
) -> ConnectionAction {
    let (mut wait_state, mut reloaded_snapshot) = (WaitState::new(worker.clock.now()), None);
    loop {
        let snapshot = reloaded_snapshot.as_ref().unwrap_or(snapshot);
        if let Some(action) = run_pipeline(worker, snapshot, session, &mut wait_state).await {
            return action;
        }
        reloaded_snapshot = Some(worker.shared.snapshot.load_full());
    }
}

/// Returns `None`, without responding, if a reload replaced `snapshot` while the request waited for a limit.
async fn run_pipeline<'w>(
    worker: &'w Worker,
    snapshot: &Arc<ConfigSnapshot>,
    session: &mut DownstreamSession<'_>,
    wait_state: &mut WaitState<'w>,
) -> Option<ConnectionAction> {
    let context = RequestContext::new(worker, snapshot, session, wait_state.arrived_at);
    let validation = session.validate_head();
    let must_close = validation.is_err();
    let kind = validation.and_then(|()| classify_request(&context, session.get_head()));

    let mut request = PendingProxyRequest { session, client_ip: context.client_ip, table_query: None };
    let (report, verdict) = match kind {
        Ok(kind) => worker.admission.check(snapshot, kind, &mut request, wait_state).await,
        Err(rejection) => (AdmissionReport::new(context.client_ip), Verdict::Denied(rejection.into())),
    };
    let monitor = worker.access_checker.create_monitor(&report.principal, context.arrived_at);

    let (mut permit, mut denial_headers) = (None, None);
    let (result, billed_cost) = match verdict {
        Verdict::Reloaded => return None,
        Verdict::Denied(denial) => {
            denial_headers = denial.rate_limit_headers;
            (Err(denial.error), None)
        }
        Verdict::Admitted(granted_permit) => {
            let (permit, table_query) = (permit.insert(granted_permit), request.table_query.as_ref());
            let call = BackendCall { context: &context, report: &report, permit, monitor, table_query };
            let (result, outcome) = call.run(request.session).await;
            (result, permit.apply_refund(outcome).await)
        }
    };
    let (mut response, error) = match result {
        Ok(response) => (response, None),
        Err(error) => (error_response::build_for_route(&error, &snapshot.config, report.route), Some(error)),
    };
    let destination = permit.as_ref().map(|permit| permit.destination);
    let record = RequestRecord::new(&context, &report, destination, error.as_ref(), response.status, billed_cost);
    record.record_usage();

    let rate_limit_headers = permit.as_ref().and_then(Permit::get_rate_limit_headers).or(denial_headers.as_ref());
    add_proxy_headers(&context, rate_limit_headers, &mut response.headers);
    if session.header_presence.origin || snapshot.config.cors.is_some() {
        let is_from_backend = matches!(destination, Some(Destination::Route(_) | Destination::UpstreamPreflight(_)));
        let (origins, is_local) = (&worker.shared.known_origins, error.is_some() || !is_from_backend);
        cors::add_response_headers(&snapshot.config, origins, session.get_head(), is_local, &mut response.headers);
    }
    let (action, abort_error) = {
        let sending = pin!(send_response(worker, session, &mut response, &mut permit, must_close));
        match error {
            Some(ProxyError::Downstream(DownstreamError::Disconnected)) => (ConnectionAction::Abort, None),
            // An error response is not interrupted, since it may be the one that reports the revocation.
            Some(_) => sending.await,
            None => monitor
                .run_until_revoked(sending)
                .await
                .unwrap_or_else(|rejection| (ConnectionAction::Abort, Some(rejection.into()))),
        }
    };
    record.finish(session.get_head(), abort_error.as_ref());
    Some(action)
}

fn classify_request(context: &RequestContext<'_>, head: &RequestHeader) -> Result<RequestKind, Rejection> {
    let builtin_path = builtin_endpoints::strip_prefix(Target::from_head(head).path);
    if cors::is_preflight(head) {
        let (config, origins) = (&context.snapshot.config, &context.worker.shared.known_origins);
        return cors::classify_preflight(config, origins, head, builtin_path.is_some());
    }
    builtin_path.map_or(Ok(RequestKind::Routed), |path| builtin_endpoints::classify_request(&head.method, path))
}

/// Adds `X-Request-Id` unless the upstream sent one. `rate_limit_headers`, if any, replace the upstream's.
fn add_proxy_headers(
    context: &RequestContext<'_>,
    rate_limit_headers: Option<&HeaderBlock>,
    headers: &mut HeaderBlock,
) {
    let mut has_request_id = false;
    // Each of these names starts with `r` or `x`, and most responses have no such header.
    if headers.has_name_starting_with(b"rx") {
        headers.retain(|name| {
            has_request_id |= name.eq_ignore_ascii_case(b"x-request-id");
            rate_limit_headers.is_none() || !is_rate_limit_header(name)
        });
    }
    if let Some(rate_limit_headers) = rate_limit_headers {
        headers.extend(rate_limit_headers);
    }
    if !has_request_id {
        headers.add("X-Request-Id", &context.request_id);
    }
}

/// Writes `response` and settles `permit`. Also returns the upstream's error if one truncated the body.
async fn send_response(
    worker: &Worker,
    session: &mut DownstreamSession<'_>,
    response: &mut Response,
    permit: &mut Option<Permit<'_>>,
    must_close: bool,
) -> (ConnectionAction, Option<ProxyError>) {
    let state = write_response(session, response, !must_close && !worker.shutdown_token.is_cancelled()).await;
    if let Some(settlement) = permit.take().map(Permit::settle) {
        settlement.await;
    }
    (finish_response(session, &state, must_close).await, state.into_upstream_error())
}

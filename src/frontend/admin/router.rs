//! Combines the endpoints, the middleware and the OpenAPI document into one router.

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::routing::get;
use axum::{Json, Router};
use utoipa::PartialSchema;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Info, OpenApi, Paths};
use utoipa_axum::router::OpenApiRouter;

use super::problem::{self, Problem};
use super::state::Admin;
use super::{assets, bans, jobs, keys, middleware, status, usage};

const MAX_BODY_BYTES: usize = 64 << 10;

impl Admin {
    pub fn build_router(self) -> Router {
        let api = OpenApiRouter::with_openapi(OpenApi::new(
            Info::new("tollgate admin API", env!("CARGO_PKG_VERSION")),
            Paths::new(),
        ));
        let (api, mut document) = api
            .merge(status::build_router())
            .merge(keys::build_router())
            .merge(usage::build_router())
            .merge(bans::build_router())
            .merge(jobs::build_router())
            .split_for_parts();
        let components = document.components.get_or_insert_default();
        components.add_security_scheme("token", SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer)));
        components.schemas.insert("Problem".into(), Problem::schema());
        document.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
        let document = Arc::new(document);
        api.route_layer(from_fn(middleware::run_mutation_to_completion))
            .route_layer(from_fn_with_state(document.clone(), middleware::reject_unknown_parameters))
            .route_layer(from_fn_with_state(self.clone(), middleware::require_admin_token))
            .route("/api/openapi.json", get(async move || Json(document)))
            .fallback(assets::serve_asset)
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .layer(map_response(problem::convert_plain_error))
            .layer(map_response(middleware::add_security_headers))
            .with_state(self)
    }
}

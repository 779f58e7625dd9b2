//! The query parameters of a paginated list.

use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::IntoParams;

use super::problem::Problem;

const DEFAULT_PAGE_SIZE: usize = 100;
const MAX_PAGE_SIZE: usize = 1000;

#[derive(Debug, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Pagination {
    /// The `next` cursor of the previous page.
    pub after: Option<String>,
    /// The maximum number of items per page. Defaults to 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
}

impl Pagination {
    pub fn get_page_size(&self) -> Result<usize, Problem> {
        match self.limit.unwrap_or(DEFAULT_PAGE_SIZE) {
            limit @ 1..=MAX_PAGE_SIZE => Ok(limit),
            limit => Err(Problem::new(
                StatusCode::BAD_REQUEST,
                format!("invalid limit {limit}: must be from 1 to {MAX_PAGE_SIZE}"),
            )),
        }
    }
}

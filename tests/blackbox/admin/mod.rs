//! The admin API and the dashboard.

mod access;
mod api;
mod dashboard;
mod fixture;
mod openapi;

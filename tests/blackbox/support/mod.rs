//! Starts tollgate and its dependencies on loopback, and stops them on drop.

mod cli;
mod client;
mod config;
mod environment;
mod instances;
mod keys;
mod metrics;
#[path = "../../../examples/airtable/mock_airtable/mod.rs"]
pub mod mock_airtable;
mod port;
mod process;
mod raw_connection;
mod redis;
mod store;
mod tollgate;
pub mod tools;
mod upstream;
mod wait;

pub use nix::sys::signal::Signal;

pub use self::cli::{run_cli_err, run_cli_for_secret, run_cli_json, run_cli_list, run_cli_ok, sum_field, wait_for_sum};
pub use self::client::{RequestBuilderExt, Response, build_client, collect_statuses, create_client_builder};
pub use self::config::Config;
pub use self::environment::{ADMIN_TOKEN, TestEnvironment};
pub use self::instances::{start_instance_pair, start_instances, start_instances_in, start_instances_on};
pub use self::keys::{ASH, MISTY, build_secret, create_key, get_auth_status, get_status, wait_for_auth_status};
pub use self::mock_airtable::Airtable;
pub use self::port::Port;
pub use self::process::{Process, run_to_completion};
pub use self::raw_connection::{RawConnection, RawMessage};
pub use self::redis::Redis;
pub use self::store::Store;
pub(crate) use self::store::on_both_stores;
pub use self::tollgate::Tollgate;
pub use self::upstream::{
    RawUpstream, RecordedRequest, ReleaseHandle, Upstream, build_pokemon_path, start_blocking_upstream,
    start_unlimited_airtable,
};
pub use self::wait::{DEFAULT_TIMEOUT, wait_until, wait_until_with_timeout};

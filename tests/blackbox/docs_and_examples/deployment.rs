//! The deployment examples pass their platforms' own checks, none of which needs the platform running.

use super::files::read_repository_file;
use crate::support::tools::{build_command, build_venv_command, get_repository_path};
use crate::support::{TestEnvironment, run_to_completion};

#[tokio::test]
async fn systemd_accepts_unit_without_warning() {
    let unit = read_repository_file("examples/systemd/tollgate.service");
    let unit = unit.replace("/usr/local/bin/tollgate", env!("CARGO_BIN_EXE_tollgate"));
    let environment = TestEnvironment::empty().file("tollgate.service", unit);
    let output =
        run_to_completion(build_command("systemd-analyze").arg("verify").arg(environment.path("tollgate.service")))
            .await;
    // `systemd-analyze` exits with 0 for an unknown setting, and also prints warnings about the host's units.
    assert!(!output.stderr.contains("tollgate"), "{}", output.stderr);
    output.expect_success();
}

#[tokio::test]
async fn sidecar_matches_kubernetes_schemas() {
    let manifest = get_repository_path("examples/kubernetes/sidecar.yaml");
    let report = run_to_completion(build_venv_command("kubernetes-validate").arg("--strict").arg(manifest))
        .await
        .expect_success();
    assert_eq!(report.matches(" passed ").count(), 3, "{report}");
}

#[tokio::test]
async fn compose_file_matches_schema_and_mounts_existing_files() {
    let path = "examples/compose/compose.yaml";
    let mut command = build_venv_command("check-jsonschema");
    run_to_completion(command.args(["--builtin-schema", "vendor.compose-spec"]).arg(get_repository_path(path)))
        .await
        .expect_success();

    let compose = read_repository_file(path);
    let mounted = compose.lines().filter_map(|line| line.trim().strip_prefix("- ")?.split(':').next());
    let mounted: Vec<_> = mounted.filter(|source| source.starts_with('.')).collect();
    assert!(!mounted.is_empty());
    for source in mounted {
        assert!(get_repository_path("examples/compose").join(source).exists(), "{source}");
    }
}

#[test]
fn image_builds_with_required_rust_version() {
    let from = format!("FROM rust:{}-", env!("CARGO_PKG_RUST_VERSION"));
    assert!(read_repository_file("examples/docker/Dockerfile").contains(&from), "{from}");
}

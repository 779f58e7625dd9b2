//! The `init` command, which writes a minimal config file.

use std::fs::File;
use std::io::{ErrorKind, Write};

use anyhow::{Context, Result, bail};

use super::output::Output;
use crate::config::{LoadMode, Loader, Secret};
use crate::management::IssuedKey;

const FIRST_KEY_ID: &str = "first";

pub(super) fn write_initial_config(loader: &Loader, upstream: &str, out: &mut Output) -> Result<()> {
    let (secret, path) = (Secret::generate(), loader.path.display());
    let text = format!(
        r#"# `tollgate check` validates this file, and a running tollgate reloads it when it changes.

[upstreams.api]
url = {url}

# A request is charged to all of its plan's limits. A rejected request is charged to none.
[plans.default]
limits = ["10/minute", "60/hour"]

# This path and everything below it.
[[routes]]
path = "/"

# Only the secret's SHA-256 digest is stored. `tollgate keys create ID` issues more keys.
[[keys]]
id = "{FIRST_KEY_ID}"
sha256 = "{sha256}"
"#,
        url = toml::Value::from(upstream.trim()),
        sha256 = hex::encode(secret.digest().0),
    );
    let config = match loader.parse(&text, LoadMode::Command, &|name| std::env::var(name).ok(), &mut Vec::new()) {
        Ok(config) => config,
        Err(error) => bail!("--upstream: {}", error.0.lines().next().unwrap_or_default()),
    };
    match File::create_new(&loader.path).and_then(|mut file| file.write_all(text.as_bytes())) {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{path} exists already, and was not overwritten")
        }
        result => result.with_context(|| format!("cannot write {path}"))?,
    }
    let (secret, listen) = (secret.expose(), config.server.listen);
    out.print_json_or_text(
        &IssuedKey { id: FIRST_KEY_ID.into(), secret: secret.into(), plan: "default".into() },
        format_args!(
            "Wrote {path} with the key `{FIRST_KEY_ID}`. Its secret is shown only now:\n\n  {secret}\n\n\
             Start with `tollgate run`, then send a request to http://{listen}/ with the secret in an x-api-key header."
        ),
    )
}

//! `keys import`, with files as spreadsheets save them.

use std::fmt::Write;
use std::process::Command;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::support::{
    ASH, Config, Store, TestEnvironment, Upstream, get_auth_status, on_both_stores, run_cli_err, run_cli_json,
    run_cli_list, run_cli_ok, run_to_completion, start_instances_on, wait_for_auth_status,
};

on_both_stores!(airtable_export_is_served_by_running_instances, large_file_is_imported_atomically);

fn build_environment_with_csv(contents: impl AsRef<[u8]>) -> TestEnvironment {
    TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url())).file("keys.csv", contents)
}

fn build_keys_csv(count: usize) -> String {
    (0..count).fold("id,secret\n".to_owned(), |mut text, index| {
        writeln!(text, "customer-{index},secret-of-customer-{index}").unwrap();
        text
    })
}

async fn airtable_export_is_served_by_running_instances(store: Store) {
    let upstream = Upstream::start();
    let instances = start_instances_on(&store, &Config::with_two_plans(&upstream.url())).await;
    let hashed = hex::encode_upper(Sha256::digest("only-hashed"));
    let export = format!(
        "\u{feff}ID,Email,Secret,SHA-256,Plan,Account,Expires,Note\r\n\
         007,a@example.com,0012,,Pro,\"Müller, Söhne\",1/2/2090 3:30pm,\"two\r\n\"\"lines\"\"\"\r\n\
         ,,,,,,,\r\n\
         acme,,,{hashed},,,12/31/2090,\r\n"
    );
    instances[0].write_file("keys.csv", export);
    assert_eq!(
        run_cli_json(&instances[0], "keys import keys.csv --ignore email").await,
        json!({ "imported": 2, "revoked": 0, "expired": 0, "ignored_columns": ["Email"] })
    );
    wait_for_auth_status(&instances, "0012", 200).await;
    wait_for_auth_status(&instances, "only-hashed", 200).await;
    let key = run_cli_json(&instances[0], "keys show 007").await;
    assert_eq!(
        json!([key["plan"], key["account"], key["expires"], key["note"]]),
        json!(["pro", "Müller, Söhne", "2090-01-02T15:30:00Z", "two\r\n\"lines\""])
    );
}

async fn large_file_is_imported_atomically(store: Store) {
    let upstream = Upstream::start();
    let config = Config::with_two_plans(&upstream.url());
    let environment = TestEnvironment::new(&config).store(&store).file("keys.csv", build_keys_csv(4500) + "last,\n");
    assert!(
        run_cli_err(&environment, "keys import keys.csv")
            .await
            .contains("row 4502: it has neither a secret nor a sha256")
    );
    assert_eq!(run_cli_list(&environment, "keys list").await.len(), 2);

    environment.write_file("keys.csv", build_keys_csv(4500));
    let output = environment.run_cli(&["keys", "import", "keys.csv"]).await;
    assert_eq!((output.stdout.as_str(), output.stderr.as_str()), ("Imported 4500 keys.\n", ""));
    assert_eq!(run_cli_list(&environment, "keys list").await.len(), 4502);
    let tollgate = environment.start().await;
    for index in [0, 1999, 2000, 4499] {
        assert_eq!(get_auth_status(&tollgate, &format!("secret-of-customer-{index}")).await, 200);
    }
}

#[tokio::test]
async fn all_common_csv_dialects_import_same_keys() {
    let plain = "id,secret,expires\na,s1,2090-02-01\nb,s2,2090-01-31\n";
    let utf16 = format!("\u{feff}{}", plain.replace(',', "\t")).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        plain.replace(',', ";"),
        plain.replace(',', " | "),
        plain.replace('\n', "\r"),
        format!("sep=;\r\n{}", plain.replace(',', ";")),
        format!("Customers; as of May,,\n\n{plain}\n,,\n"),
        plain.replace("\nb", "\nid,secret,expires\nb"),
        plain.replace("2090-02-01", "1/2/2090").replace("2090-01-31", "31/1/2090"),
        plain.replace("2090-02-01", "2/1/2090").replace("2090-01-31", "1/31/2090"),
    ];
    for file in texts.into_iter().map(String::into_bytes).chain([utf16]) {
        let environment = build_environment_with_csv(&file);
        run_cli_ok(&environment, "keys import keys.csv").await;
        let keys = run_cli_list(&environment, "keys list").await;
        let stored = keys.iter().filter(|key| key["source"] == "store").map(|key| [&key["id"], &key["expires"]]);
        let expected = json!([["a", "2090-02-01T00:00:00Z"], ["b", "2090-01-31T00:00:00Z"]]);
        assert_eq!(json!(stored.collect::<Vec<_>>()), expected, "{}", String::from_utf8_lossy(&file));
    }
}

#[tokio::test]
async fn invalid_file_names_its_row_and_imports_nothing() {
    let (environment, duplicate_secret_csv) = (build_environment_with_csv(""), format!("id,secret\nb,{ASH}"));
    for (file, cause) in [
        ("", "the file is empty"),
        ("a,hunter2\n", "must name the columns"),
        ("id,secret,Exipres\n", "unknown column `Exipres`"),
        ("id,secret,ID\n", "columns 1 and 3 are both read as `id`"),
        ("id,secret,status\na,hunter2,pending", "row 2: the column `status` has the unknown value `pending`"),
        ("id,secret,status\na,hunter2,1", "the unknown value `1`"),
        ("id,secret,status\na,hunter2,active\nb,s2,", "row 3: the column `status` is empty"),
        ("id,secret,active\na,hunter2,false\nb,s2,", "row 3: the column `active` is empty"),
        ("id,secret,active\na,hunter2,✓\nb,s2,x", "row 3: the column `active` has the unknown value `x`"),
        ("id,secret,revoked_at\na,hunter2,soon", "the unknown value `soon`"),
        ("id,secret\na,hunter2\n\na,s2", "row 4: the id `a` is in an earlier row"),
        ("id,secret\ra,hunter2\rb,hunter2", "row 3: `b` has the same secret as `a`"),
        ("id,secret\r\nash,hunter2", "row 2: a key with the id `ash` exists"),
        (&duplicate_secret_csv, "row 2: `b` has the same secret as `ash`"),
        ("id,secret,note\na,hunter2,\"x\ny\"\n,s2,", "row 3 (line 4): the id is empty"),
        ("id,secret,plan\na,hunter2,gold", "row 2: "),
        ("id,sha256\na,hunter2", "row 2: sha256 must be 64"),
        ("id,secret\na,1.23457E+19", "row 2: its secret looks like a number"),
        ("id,secret\n1.2E+15,hunter2", "row 2: its id looks like a number"),
        ("id,secret\na,#NAME?", "row 2: its secret looks like a spreadsheet's formula"),
        ("id,secret\na, \"hunter2\"", "row 2: a space comes before"),
        ("id,secret\na,hunter2,more", "row 2: it has more cells"),
        ("id,secret,note\na,hunter2,\"x\nb,s2,\"y\"\nc,s3,", "row 2: a quote is never closed"),
        ("id,secret,expires\na,hunter2,1/2/2090", "order of day and month"),
        ("id,secret,expires\na,hunter2,1/2/2090\nb,s2,1/31/2090\nc,s3,31/1/2090", "order of day and month"),
    ] {
        environment.write_file("keys.csv", file);
        let error = run_cli_err(&environment, "keys import keys.csv").await;
        assert!(error.contains(cause) && !error.contains("hunter2"), "{file:?}: {error}");
    }
    assert_eq!(run_cli_list(&environment, "keys list").await.len(), 2);
}

#[tokio::test]
async fn long_file_shows_progress_bar_on_terminal() {
    let environment = build_environment_with_csv(build_keys_csv(5000));
    let mut terminal = Command::new("python3");
    terminal.args(["-c", "import pty, sys; pty.spawn(sys.argv[1:])", env!("CARGO_BIN_EXE_tollgate")]);
    terminal.args(["keys", "import", "keys.csv"]).current_dir(environment.path(""));
    terminal.env_clear().env("PATH", std::env::var_os("PATH").unwrap()).env("TERM", "xterm");
    let output = run_to_completion(&mut terminal).await.expect_success();
    for text in ["checking", "importing", "/5,000", "Imported 5000 keys."] {
        assert!(output.contains(text), "{output}");
    }
}

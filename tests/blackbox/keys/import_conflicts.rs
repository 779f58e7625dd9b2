//! `keys import` while another command creates one of its ids.

use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use crate::support::{Config, Store, TestEnvironment, Upstream, on_both_stores, run_cli_err, run_cli_list, run_cli_ok};

on_both_stores!(exactly_one_of_several_imports_with_common_id_succeeds);

/// `shared` sorts last, so the import stages it in its last chunk.
fn build_csv(prefix: &str) -> String {
    let rows: String = (0..2500).map(|index| format!("{prefix}-{index},secret-{prefix}-{index}\n")).collect();
    format!("id,secret,note\n{rows}shared,secret-{prefix},{prefix}\n")
}

/// Relays connections to Redis, but pauses the first command that contains `pattern`. The returned channel
/// yields a sender when that command is paused, and dropping the sender resumes it.
async fn start_pausing_relay(store: &Store, pattern: &'static str) -> (String, oneshot::Receiver<oneshot::Sender<()>>) {
    let Store::Redis(redis) = store else { panic!("the relay needs Redis") };
    let (listener, redis_address) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), redis.address());
    let (url, (pause_sender, pause_receiver)) =
        (format!("redis://{}", listener.local_addr().unwrap()), oneshot::channel());
    let pause_sender = std::sync::Arc::new(parking_lot::Mutex::new(Some(pause_sender)));
    tokio::spawn(async move {
        loop {
            let (mut client_reader, mut client_writer) = listener.accept().await.unwrap().0.into_split();
            let (mut redis_reader, mut redis_writer) = TcpStream::connect(redis_address).await.unwrap().into_split();
            tokio::spawn(async move { tokio::io::copy(&mut redis_reader, &mut client_writer).await });
            let pause_sender = pause_sender.clone();
            tokio::spawn(async move {
                let mut buffer = vec![0; 1 << 16];
                while let Ok(length @ 1..) = client_reader.read(&mut buffer).await {
                    let is_match = memchr::memmem::find(&buffer[..length], pattern.as_bytes()).is_some();
                    let sender = pause_sender.lock().take_if(|_| is_match);
                    if let Some(sender) = sender {
                        let (resume_sender, resume_receiver) = oneshot::channel();
                        sender.send(resume_sender).unwrap();
                        let _ = resume_receiver.await;
                    }
                    redis_writer.write_all(&buffer[..length]).await.unwrap();
                }
            });
        }
    });
    (url, pause_receiver)
}

async fn exactly_one_of_several_imports_with_common_id_succeeds(store: Store) {
    let (environment, prefixes) =
        (TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url())).store(&store), ["a", "b", "c"]);
    prefixes.iter().for_each(|prefix| environment.write_file(prefix, build_csv(prefix)));
    let outputs =
        join_all(prefixes.map(async |prefix| (prefix, environment.run_cli(&["keys", "import", prefix]).await))).await;
    let (succeeded, failed): (Vec<_>, Vec<_>) = outputs.iter().partition(|(_, output)| output.status.success());
    assert_eq!(succeeded.len(), 1, "{outputs:?}");
    assert!(failed.iter().all(|(_, output)| output.stderr.contains("`shared` exists already")), "{failed:?}");
    let keys = run_cli_list(&environment, "keys list").await;
    assert_eq!(keys.len(), 2 + 2501);
    assert_eq!(keys.last().unwrap()["note"], succeeded[0].0);
}

#[tokio::test]
async fn id_created_before_redis_commit_fails_whole_import() {
    for (paused_command, created_id, expected_key_count) in
        [("stage_new", "shared", 3), ("commit_if_unchanged", "shared", 3), ("commit_if_unchanged", "other", 2504)]
    {
        let (upstream, store) = (Upstream::start(), Store::redis().await);
        let (url, pause) = start_pausing_relay(&store, paused_command).await;
        let config = Config::with_two_plans(&upstream.url());
        let importer = TestEnvironment::new(&config).env("TOLLGATE_REDIS_URL", &url).file("a", build_csv("a"));
        let creator = TestEnvironment::new(&Config::with_two_plans(&upstream.url())).store(&store);
        let create_key = async {
            let _resume_on_drop = pause.await.unwrap();
            run_cli_ok(&creator, &format!("keys create {created_id}")).await;
        };
        let (output, ()) = tokio::join!(importer.run_cli(&["keys", "import", "a"]), create_key);
        assert_eq!(output.stderr.contains("`shared` exists already"), created_id == "shared", "{output:?}");
        assert_eq!(run_cli_list(&creator, "keys list").await.len(), expected_key_count, "{paused_command}");
    }
}

#[tokio::test]
async fn id_in_committed_redis_import_cannot_be_created() {
    let store = Store::redis().await;
    let (environment, Store::Redis(redis)) =
        (TestEnvironment::new(&Config::with_two_plans(&Upstream::start().url())).store(&store), &store)
    else {
        unreachable!()
    };
    run_cli_ok(&environment, "keys create shared").await;
    // The state between an import's commit and the transfer of its last keys.
    let body: String = redis.command(&["HGET", "tollgate:{records}:keys", "shared"]).await;
    redis.command::<()>(&["FLUSHALL"]).await;
    redis.command::<()>(&["RPUSH", "tollgate:{records}:keys:inbox", "shared", &body]).await;
    assert!(run_cli_err(&environment, "keys create shared").await.contains("exists already"));
}

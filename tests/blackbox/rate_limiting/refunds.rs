//! A client cannot get a refund by ending a request that has reached the upstream.

use crate::support::{ASH, Config, RawConnection, RawUpstream, RequestBuilderExt, Tollgate, wait_until};

#[tokio::test]
async fn request_ended_by_client_is_not_refunded() {
    let (head_sender, mut head_receiver) = tokio::sync::mpsc::unbounded_channel();
    let silent_upstream = RawUpstream::with_handler(move |mut connection, _| {
        let head_sender = head_sender.clone();
        async move {
            let _ = head_sender.send(connection.read_head().await);
            connection.read_to_end().await;
        }
    });

    let tables = "[server]\nmax_body = '4B'\n[caps]\nstall_time = '3s'";
    let config =
        Config::with_keys(&silent_upstream.url()).plan("limits = ['10/hour']\nrefund = ['4xx']").tables(tables);
    let tollgate = Tollgate::start(&config).await;
    let head = format!("POST / HTTP/1.1\r\nHost: x\r\nx-api-key: {ASH}\r\nTransfer-Encoding: chunked\r\n\r\n");
    for (body, expected) in [("0\r\n\r\n", None), ("", Some(408)), ("5\r\n12345\r\n", Some(413)), ("z\r\n", Some(400))]
    {
        let mut client = RawConnection::connect(tollgate.address()).await;
        client.send(&head).await;
        assert!(head_receiver.recv().await.unwrap().is_some());
        client.send(body).await;
        if let Some(expected) = expected {
            assert_eq!(client.read_message().await.unwrap().status(), expected);
        }
    }
    let is_recorded =
        async || tollgate.scrape_metrics().await.count("tollgate_requests_total", &[("outcome", "abandoned")]) == 1;
    wait_until("the disconnect is recorded", is_recorded).await;
    assert_eq!(tollgate.get("/_tollgate/usage").key(ASH).fetch().await.json()["limits"][0]["remaining"], 6);
}

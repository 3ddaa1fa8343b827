//! What Chromium's DevTools server is sent, and where its URLs lead.

use sandgate_gateway::EndpointStyle::Path;
use sandgate_gateway::Scheme;
use serde_json::{Value, json};

use crate::lab::{ACCESS, Lab};
use crate::wire::{NAVIGATE, request, websocket};

fn json_reply(body: &str) -> String {
    let head =
        "HTTP/1.1 200 OK\r\nContent-Type:application/json; charset=UTF-8\r\nConnection: close";
    format!("{head}\r\nContent-Length:{}\r\n\r\n{body}", body.len())
}

#[tokio::test]
async fn listed_urls_lead_back_through_the_route() {
    let lab = Lab::with(|settings| settings.public_scheme = Some(Scheme::Https)).await;
    let sandbox = lab.scripted("a").await;
    let listing = json!([{
        "title": "ws://localhost:9/",
        "webSocketDebuggerUrl": "ws://localhost:9/devtools/page/1",
        "devtoolsFrontendUrl": "https://example.com/inspector.html?ws=localhost:9/devtools/page/1",
    }]);
    let signed = lab.link("a", 9, Path).prefix;
    for (host, prefix) in [("a-9.sandbox.test", ""), ("localhost:1", "/a/9"), ("x.test", &signed)] {
        let (path, header) = (format!("{prefix}/json/list"), format!("Host: {host}"));
        let reply =
            lab.answered(&sandbox, &path, &[&header], &json_reply(&listing.to_string())).await;
        let socket = format!("{host}{prefix}/devtools/page/1");
        let expected = json!([{
            "title": "ws://localhost:9/",
            "webSocketDebuggerUrl": format!("wss://{socket}"),
            "devtoolsFrontendUrl": format!("{prefix}/devtools/inspector.html?wss={socket}"),
        }]);
        assert_eq!(serde_json::from_str::<Value>(&reply.body).unwrap(), expected);
    }
}

#[tokio::test]
async fn another_services_json_is_left_alone() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    for body in [r#"{"b":1,  "a":2}"#, "[1", r#"{"webSocketDebuggerUrl":1}"#] {
        assert_eq!(lab.answered(&sandbox, "/a/9/json", &[], &json_reply(body)).await.body, body);
    }
}

#[tokio::test]
async fn an_admitted_socket_passes_chromiums_own_checks() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    let headers = websocket(&["Host: a-9.sandbox.test", "Origin: https://tool.example", ACCESS]);
    let seen = lab.get("/devtools/browser/1", &headers).await.echoed();
    assert_eq!((seen.header("host"), seen.header("origin")), (Some("localhost:9"), None));
}

#[tokio::test]
async fn an_empty_front_page_becomes_a_list_of_targets_only_for_chromium() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let front_page = async |listing: Value| {
        let mut client = lab.connect().await;
        client.send(request("GET", "/a/9/", &[NAVIGATE])).await;
        for body in [String::new(), listing.to_string()] {
            let mut service = sandbox.accept().await;
            service.head().await;
            service.send(json_reply(&body)).await;
        }
        client.message().await.body
    };
    let hostile = "\"><script>";
    let page = front_page(json!([{
        "title": hostile,
        "type": hostile,
        "url": hostile,
        "devtoolsFrontendUrl": "javascript:alert(1)",
        "webSocketDebuggerUrl": format!("ws://localhost:9/devtools/page/{hostile}"),
    }]))
    .await;
    assert!(page.contains(r#"href="/a/9/devtools/inspector.html?ws="#), "{page}");
    assert_eq!(page.matches("&quot;&gt;&lt;script&gt;").count(), 4, "{page}");
    assert!(!page.contains("javascript:"), "{page}");

    assert!(front_page(json!([])).await.contains("no page open"));
    for other in [json!({}), json!([1]), json!([{ "webSocketDebuggerUrl": "ws://a/b" }])] {
        assert_eq!(front_page(other).await, "");
    }
}

#[tokio::test]
async fn a_listing_that_would_swell_in_memory_is_passed_on_unparsed() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let filler = ["[".repeat(120), "0,".repeat(20_000), "0".into(), "]".repeat(120)].concat();
    let body = format!(r#"{{"webSocketDebuggerUrl":"ws://a/b","x":{filler}}}"#);
    let reply = lab.answered(&sandbox, "/a/9/json", &[], &json_reply(&body)).await;
    assert_eq!(reply.body.len(), body.len());
}

#[tokio::test]
async fn the_link_in_a_front_ends_query_stays_outside() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    let link = lab.link("a", 9, Path);
    let page = format!("/devtools/inspector.html?ws=localhost{}/devtools/page/1", link.prefix);
    let seen = lab.follow(&link, &page, &[]).await.echoed();
    assert_eq!(seen.first_line(), "GET /devtools/inspector.html HTTP/1.1");
}

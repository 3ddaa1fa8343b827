//! A browser's way from a link to a cookie, and which pages may then use a port.

use sandgate_gateway::EndpointStyle::Host;
use sandgate_gateway::{Route, Scheme, Tokens};

use crate::lab::Lab;
use crate::wire::{Message, NAVIGATE, last_reply, websocket};

const HOST: &str = "Host: a-80.sandbox.test:8443";
const SIBLING: &str = "Origin: http://b-80.sandbox.test:8443";

/// Follows a link to `path` as far as the reply that sets the cookie.
async fn enter(lab: &Lab, path: &str) -> Message {
    let first = lab.follow(&lab.link("a", 80, Host), path, &[NAVIGATE]).await;
    let (_, entrance) =
        first.header("location").unwrap().split_once("://a-80.sandbox.test:8443").unwrap();
    lab.get(entrance, &[HOST, NAVIGATE]).await
}

async fn cookie(lab: &Lab) -> String {
    let entered = enter(lab, "/").await;
    format!("Cookie: {}", entered.header("set-cookie").unwrap().split(';').next().unwrap())
}

#[tokio::test]
async fn a_navigation_trades_its_link_for_a_cookie_of_that_host_alone() {
    let lab = Lab::with(|settings| settings.public_scheme = Some(Scheme::Https)).await;
    let sandbox = lab.echoing("a").await;
    let entered = enter(&lab, "//x.example/?q=%2F").await;
    assert_eq!(
        entered.header("location"),
        Some("https://a-80.sandbox.test:8443//x.example/?q=%2F")
    );
    let set = entered.header("set-cookie").unwrap();
    assert!(
        set.starts_with("__Host-") && set.ends_with("; Path=/; HttpOnly; SameSite=Lax; Secure")
    );
    assert!(sandbox.dialled().is_empty());

    let framed = [NAVIGATE, "Sec-Fetch-Dest: iframe"];
    assert_eq!(lab.follow(&lab.link("a", 80, Host), "/", &framed).await.status(), 200);
}

#[tokio::test]
async fn the_cookie_opens_one_host_route_until_revoked_and_stays_outside() {
    let lab = Lab::start().await;
    let sandbox = lab.echoing("a").await;
    lab.gateway.publish("a", sandbox.private_route());
    let cookie = cookie(&lab).await;
    let seen =
        lab.get("/", &[HOST, "Cookie: sandgate-link=1-planted; a=b", &cookie]).await.echoed();
    assert_eq!(seen.header("cookie"), Some("a=b"));

    for host in ["Host: a-81.sandbox.test", "Host: a-44772.sandbox.test", "Host: localhost"] {
        assert_eq!(lab.get("/a/80/", &[host, &cookie]).await.status(), 401, "{host}");
    }
    let tokens = Tokens { link_generation: 1, ..sandbox.route().tokens };
    lab.gateway.publish("a", Route { tokens, ..sandbox.private_route() });
    lab.get("/", &[HOST, &cookie]).await.assert_refused(401, "INVALID_LINK");
}

#[tokio::test]
async fn no_other_page_can_use_the_cookie() {
    let lab = Lab::start().await;
    lab.gateway.publish("a", lab.echoing("a").await.private_route());
    let cookie = cookie(&lab).await;
    for (headers, status) in [
        (websocket(&[SIBLING]), 403),
        (websocket(&["Origin: null"]), 403),
        (websocket(&["Origin: http://a-80.sandbox.test"]), 403),
        (vec![SIBLING], 403),
        (vec!["Sec-Fetch-Site: same-site", "Sec-Fetch-Mode: no-cors"], 403),
        (vec!["Sec-Fetch-Site: same-site", NAVIGATE, "Sec-Fetch-Dest: iframe"], 403),
        (vec!["Referer: http://b-80.sandbox.test:8443/"], 403),
        (vec!["Sec-Fetch-Site: cross-site", NAVIGATE, "Sec-Fetch-Dest: document"], 200),
        (vec!["Sec-Fetch-Site: same-origin", "Origin: null"], 200),
        (websocket(&["Origin: http://a-80.sandbox.test:8443"]), 200),
    ] {
        let reply = lab.get("/", &[&[HOST, &cookie], &headers[..]].concat()).await;
        assert_eq!(reply.status(), status, "{headers:?}");
        assert!(reply.header("content-security-policy").is_some() == (status == 200));
    }
}

#[tokio::test]
async fn an_open_port_takes_websockets_only_from_its_own_sandboxs_pages() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    for path in ["/devtools/browser/1", "/.sandgate/tcp", "/websockify"] {
        for origin in [SIBLING, "Origin: null", "Origin: http://a-81.example.com:8443"] {
            let reply = lab.get(path, &websocket(&[HOST, origin])).await;
            reply.assert_refused(403, "ORIGIN_NOT_ALLOWED");
        }
    }
    for own in ["Origin: http://a-80.sandbox.test:8443", "Origin: http://a-81.sandbox.test:8443"] {
        assert_eq!(lab.get("/", &websocket(&[HOST, own])).await.status(), 200);
    }
    assert_eq!(lab.get("/", &[HOST, SIBLING]).await.status(), 200);
    assert_eq!(
        lab.follow(&lab.link("a", 80, Host), "/", &websocket(&[SIBLING])).await.status(),
        200
    );
}

#[tokio::test]
async fn a_sandbox_cannot_touch_its_siblings_cookies_or_ours() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let reply = last_reply(
        200,
        "Set-Cookie: a=b; Domain=sandbox.test; Path=/;\tdOMAIN = .sandbox.test; HttpOnly\r\n\
         Set-Cookie: sandgate-link=x\r\nClear-Site-Data: \"cookies\"",
    );
    for headers in [&[HOST][..], &[HOST, NAVIGATE]] {
        let reply = lab.answered(&sandbox, "/", headers, &reply).await;
        assert_eq!(reply.header("set-cookie"), Some("a=b; Path=/; HttpOnly"));
        assert_eq!(reply.header("clear-site-data"), None);
    }
}

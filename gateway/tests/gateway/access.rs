//! Tokens, hosts and ports.

use sandgate_gateway::{Access, Route};

use crate::lab::{ACCESS, EXECD, Lab, POLICY};

#[tokio::test]
async fn each_kind_of_port_opens_only_to_its_own_token() {
    let lab = Lab::start().await;
    let sandbox = lab.echoing("a").await;
    lab.gateway.publish("a", Route { access: Access::Token, ..sandbox.route() });
    for (path, right) in [("/a/44772/", EXECD), ("/a/18080/", POLICY), ("/a/80/", ACCESS)] {
        let mut others = vec![EXECD, POLICY, ACCESS];
        others.retain(|&other| other != right);
        lab.get(path, &others).await.assert_refused(401, "MISSING_TOKEN");

        let (short, long) = (&right[..right.len() - 1], &format!("{right}x"));
        for wrong in [&[short][..], &[long], &[right, long], &[long, right]] {
            lab.get(path, wrong).await.assert_refused(401, "INVALID_TOKEN");
        }
        assert_eq!(lab.get(path, &[right]).await.status() / 100, 2);
    }
    assert_eq!(sandbox.dialled(), [44772, 80]);
}

#[tokio::test]
async fn public_access_does_not_open_execd_or_the_policy_port() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    for path in ["/a/44772/", "/a/18080/"] {
        lab.get(path, &[]).await.assert_refused(401, "MISSING_TOKEN");
    }
}

#[tokio::test]
async fn a_wrong_access_token_is_refused_whatever_else_is_sent() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    for path in ["/a/80/", "/a/44772/", "/a/18080/"] {
        let reply = lab.get(path, &[EXECD, POLICY, "OpenSandbox-Secure-Access: no"]).await;
        reply.assert_refused(401, "INVALID_TOKEN");
    }
}

#[tokio::test]
async fn an_empty_token_opens_nothing() {
    let lab = Lab::start().await;
    let mut route = lab.echoing("a").await.route();
    route.tokens.execd.clear();
    lab.gateway.publish("a", route);
    let reply = lab.get("/a/44772/", &["X-EXECD-ACCESS-TOKEN: "]).await;
    reply.assert_refused(401, "INVALID_TOKEN");
}

#[tokio::test]
async fn a_foreign_host_needs_a_token_even_on_an_open_route() {
    let lab = Lab::start().await;
    lab.echoing("a").await;
    for ours in ["192.0.2.1:1", "[::1]:1", "LocalHost", "gate.example.com", "x.sandbox.test"] {
        let reply = lab.get("/a/80/", &[&format!("Host: {ours}")]).await;
        assert_eq!(reply.status(), 200, "{ours}");
    }
    for foreign in ["rebound.example", "127.0.0.1.example", "xsandbox.test", ""] {
        let host = format!("Host: {foreign}");
        lab.get("/a/80/", &[&host]).await.assert_refused(403, "HOST_NOT_ALLOWED");
        assert_eq!(lab.get("/a/80/", &[&host, ACCESS]).await.status(), 200);
        assert_eq!(lab.get("/a/44772/", &[&host, EXECD]).await.status(), 200);
    }
}

#[tokio::test]
async fn a_port_list_closes_other_ports_but_not_ours() {
    let lab = Lab::start().await;
    let sandbox = lab.echoing("a").await;
    lab.gateway.publish("a", Route { ports: Some(vec![80..=81]), ..sandbox.route() });
    for (port, status) in [(79, 403), (80, 200), (81, 200), (82, 403), (44772, 200), (18080, 201)] {
        let reply = lab.get(&format!("/a/{port}/"), &[EXECD, POLICY, ACCESS]).await;
        assert_eq!(reply.status(), status, "{port}");
    }
    assert_eq!(sandbox.dialled(), [80, 81, 44772]);
}

//! Redirects and cookies stay inside the route by which they came.

use sandgate_gateway::EndpointStyle::{Host, Path};

use crate::lab::Lab;
use crate::wire::{NAVIGATE, last_reply};

#[tokio::test]
async fn a_reply_stays_under_a_plain_or_signed_prefix() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    for prefix in ["/a/80", &lab.link("a", 80, Path).prefix] {
        for (name, sent, expected) in [
            ("Location", "/login?next=%2F", "@/login?next=%2F"),
            ("Location", "/a/80/login", "@/login"),
            ("Location", "/a/800", "@/a/800"),
            ("Location", "login", "login"),
            ("Location", "http://localhost:1/x", "http://localhost:1@/x"),
            ("Location", "http://127.0.0.1:80?x", "http://localhost:1@/?x"),
            ("Location", "//example.com/x", "//example.com/x"),
            ("Location", "http://localhost:2/x", "http://localhost:2/x"),
            ("Set-Cookie", "a=b; path=/; Secure", "a=b; Secure; Path=@/"),
            ("Set-Cookie", "a=b; Path=/x; Path=/y", "a=b; Path=@/y"),
            ("Set-Cookie", "a=b", "a=b"),
            ("Service-Worker-Allowed", "/", "@/"),
            ("Service-Worker-Allowed", "/../../", "@/"),
            ("Service-Worker-Allowed", "../../", "@/"),
        ] {
            let (path, reply) = (format!("{prefix}/"), last_reply(302, &format!("{name}: {sent}")));
            let reply = lab.answered(&sandbox, &path, &["Host: localhost:1"], &reply).await;
            assert_eq!(reply.header(name), Some(&*expected.replace('@', prefix)));
        }
    }
}

#[tokio::test]
async fn a_cookie_or_worker_from_the_bare_prefix_does_not_cover_other_ports() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let reply = lab.answered(&sandbox, "/a/80", &[], &last_reply(200, "Set-Cookie: a=b")).await;
    assert_eq!(reply.header("set-cookie"), Some("a=b; Path=/a/80/"));
    assert_eq!(reply.header("service-worker-allowed"), Some("/a/80/"));
}

#[tokio::test]
async fn a_redirect_on_a_signed_host_keeps_its_link() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let host = lab.link("a", 80, Host).header;
    let reply = last_reply(302, "Location: http://a-80.sandbox.test:8443/x");
    let reply = lab.answered(&sandbox, "/", &[&host], &reply).await;
    assert_eq!(reply.header("location"), Some(&*(host.replace("Host: ", "http://") + "/x")));
}

#[tokio::test]
async fn a_sandbox_sets_no_lasting_policy_for_the_gateways_name_or_its_load_balancer() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    for name in ["NEL", "Strict-Transport-Security", "X-Accel-Redirect"] {
        let reply = last_reply(200, &format!("{name}: x"));
        assert_eq!(lab.answered(&sandbox, "/a/80/", &[], &reply).await.header(name), None);
    }
}

#[tokio::test]
async fn a_client_with_an_api_key_is_not_led_off_its_route() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let redirect = async |path: &str, headers: &[&str], to: &str| {
        lab.answered(&sandbox, path, headers, &last_reply(307, &format!("Location: {to}"))).await
    };
    let (key, host) = ("OPEN-SANDBOX-API-KEY: secret", "Host: a-80.sandbox.test");
    for headers in [&[key][..], &["X-API-Key: secret"], &[key, NAVIGATE], &[key, host]] {
        let path = if headers.contains(&host) { "/" } else { "/a/80/" };
        for to in [
            "http://example.com/",
            "http://localhost.example.com/",
            "http://a-80.sandbox.test@example.com/",
            "https:example.com",
            "//example.com/",
            "/\\example.com/",
            "/\t/example.com/",
            "/../../b/80/",
            "/%2E%2e/81/",
            "../81/",
            "/x\r\nLocation: //example.com/",
        ] {
            redirect(path, headers, to).await.assert_refused(502, "REDIRECT_NOT_ALLOWED");
        }
        for to in ["/x?next=http://example.com/../", "x/y:z", "?x", "http://localhost/x"] {
            assert_eq!(redirect(path, headers, to).await.status(), 307, "{to}");
        }
    }
    redirect("/a/80", &[key], "18080/policy").await.assert_refused(502, "REDIRECT_NOT_ALLOWED");
    assert_eq!(redirect("/a/80/", &[], "http://example.com/").await.status(), 307);
}

//! Redirects and cookies stay inside the route by which they came.

use sandgate_gateway::EndpointStyle::{Host, Path};

use crate::lab::Lab;
use crate::wire::last_reply;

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
        ] {
            let (path, reply) = (format!("{prefix}/"), last_reply(302, &format!("{name}: {sent}")));
            let reply = lab.answered(&sandbox, &path, &["Host: localhost:1"], &reply).await;
            assert_eq!(reply.header(name), Some(&*expected.replace('@', prefix)));
        }
    }
}

#[tokio::test]
async fn a_cookie_set_at_the_bare_prefix_does_not_cover_other_ports() {
    let lab = Lab::start().await;
    let sandbox = lab.scripted("a").await;
    let reply = lab.answered(&sandbox, "/a/80", &[], &last_reply(200, "Set-Cookie: a=b")).await;
    assert_eq!(reply.header("set-cookie"), Some("a=b; Path=/a/80/"));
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

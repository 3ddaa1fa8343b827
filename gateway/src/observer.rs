//! Tells whoever keeps a log what was decided about each request for a sandbox that exists.

use std::fmt;

use pingora_http::RequestHeader;

use crate::Gateway;
use crate::access::Authority;
use crate::refusal::Refusal;

/// It is called on the request path, so it must not block.
pub trait Observer: Send + Sync + 'static {
    /// Called once for each request, before it is passed on.
    fn observe(&self, sighting: Sighting<'_>);
}

/// One request, and the verdict on it.
#[derive(Clone, Copy, Debug)]
pub struct Sighting<'a> {
    /// The sandbox's id.
    pub sandbox: &'a str,
    /// The sandbox's port.
    pub port: u16,
    /// As sent.
    pub method: &'a str,
    /// With no route prefix, and so no link, and with no query.
    pub path: &'a str,
    /// What admitted it, or the code of its refusal.
    pub verdict: Result<&'static str, &'static str>,
}

impl Gateway {
    /// Sets the observer. There is only ever one.
    pub fn report_to(&self, observer: Box<dyn Observer>) {
        let _ = self.observer.set(observer);
    }

    /// The first `prefix` bytes of the path are the route's.
    pub(crate) fn report(
        &self,
        (sandbox, port): (&str, u16),
        request: &RequestHeader,
        prefix: usize,
        verdict: Result<Authority, &Refusal>,
    ) {
        let Some(observer) = self.observer.get() else { return };
        let verdict =
            verdict.map_err(|refusal| refusal.status_and_code().1).map(
                |authority| match authority {
                    Authority::Token => "token",
                    Authority::Link => "signed link",
                    Authority::Cookie => "signed link's cookie",
                    Authority::Open => "open port",
                },
            );
        let path = request.uri.path().get(prefix..).filter(|rest| !rest.is_empty()).unwrap_or("/");
        observer.observe(Sighting {
            sandbox,
            port,
            method: request.method.as_str(),
            path,
            verdict,
        });
    }
}

impl fmt::Debug for dyn Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

//! `/v1/filesystem/{uid}/{gid}/...`: the file routes, with another user's rights.
//!
//! The kernel does the checking. execd takes on that user's file system ids each time the request
//! is polled, and gives them up before anything else can run on its one thread.

use std::future::poll_fn;
use std::pin::pin;

use axum::body::{Body, HttpBody};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use futures_util::stream::{self, StreamExt};
use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, getgroups, setfsgid, setfsuid, setgroups};

use crate::accounts;
use crate::api::{ApiError, Context, Path};
use crate::process::Credentials;

pub(super) async fn assume(
    Path((uid, gid)): Path<(u32, u32)>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if uid == u32::MAX || gid == u32::MAX {
        return Err(ApiError::invalid(format!("{} is not a valid id", u32::MAX)));
    }
    let uid = Uid::from_raw(uid);
    let gid = Gid::from_raw(gid);
    if (uid, gid) == (Uid::effective(), Gid::effective()) {
        return Ok(next.run(request).await);
    }

    let action = format!("act as {uid}:{gid}");
    let user = accounts::user(uid).cannot("read /etc/passwd")?;
    let groups = accounts::memberships(user.as_ref(), gid).cannot("read /etc/group")?;
    let own = getgroups().cannot(&action)?;
    let switch = Switch {
        user: Credentials { uid, gid, groups },
        own: Credentials { uid: Uid::effective(), gid: Gid::effective(), groups: own },
    };
    // Success here shows that execd has the capabilities, which nothing can take from it later.
    let trial = take_on(&switch.user);
    switch.restore();
    trial.cannot(&action)?;

    let mut handler = pin!(next.run(request));
    let response = poll_fn(|cx| switch.during(|| handler.as_mut().poll(cx))).await;
    if response.body().size_hint().exact().is_some() {
        return Ok(response);
    }
    // A listing goes on opening directories while it is sent.
    Ok(response.map(|body| {
        let mut body = body.into_data_stream();
        Body::from_stream(stream::poll_fn(move |cx| switch.during(|| body.poll_next_unpin(cx))))
    }))
}

struct Switch {
    user: Credentials,
    own: Credentials,
}

impl Switch {
    fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        take_on(&self.user).expect("the same switch has succeeded before");
        let result = work();
        self.restore();
        result
    }

    fn restore(&self) {
        // Only the groups can fail, and only if they could not be changed in the first place.
        setfsuid(self.own.uid);
        setfsgid(self.own.gid);
        let _ = setgroups(&self.own.groups);
        // A change of ids resets this to the system's default.
        let _ = prctl::set_dumpable(false);
    }
}

/// Leaving uid 0 also suspends the capabilities that override file permissions.
fn take_on(Credentials { uid, gid, groups }: &Credentials) -> nix::Result<()> {
    setgroups(groups)?;
    setfsgid(*gid);
    setfsuid(*uid);
    // These calls report no failure, only the id that was in force.
    if setfsgid(*gid) != *gid || setfsuid(*uid) != *uid {
        return Err(Errno::EPERM);
    }
    Ok(())
}

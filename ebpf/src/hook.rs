//! The two ways to attach a program to an interface, so that it stays when the daemon is gone.
//!
//! tcx (Linux 6.6) holds a program by a pinned link. Before that, a filter of the interface's
//! clsact qdisc holds it. Both run it at the same point, and both swap it atomically.

use std::{error::Error, io, mem, os::unix::fs::symlink, path::Path};

use aya::programs::{
    Link, LinkOrder, SchedClassifier, TcAttachType,
    links::{FdLink, PinnedLink},
    tc::{NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle, qdisc_add_clsact},
};

/// The first. Of the filters with one priority the newest runs first, so ours precedes a CNI's.
const PRIORITY: u16 = 1;
const HANDLE: TcHandle = TcHandle::new(0, 0x5a9d);

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// Interfaces are those of the calling thread's network namespace.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Hook {
    Tcx,
    Clsact,
}

impl Hook {
    /// Asks the kernel, since distributions backport tcx.
    pub(crate) fn probe() -> Self {
        match SchedClassifier::query_tcx("lo", TcAttachType::Ingress) {
            Ok(_) => Self::Tcx,
            Err(_) => Self::Clsact,
        }
    }

    /// Switches the link that `pin` holds to `program`. False if it holds none.
    pub(crate) fn switch(self, program: &mut SchedClassifier, pin: &Path) -> Outcome<bool> {
        if self == Self::Clsact || !pin.exists() {
            return Ok(false);
        }
        let link = FdLink::from(PinnedLink::from_pin(pin)?).try_into()?;
        let id = program.attach_to_link(link)?;
        // Closing our descriptor detaches nothing: the pin holds the link.
        program.take_link(id)?;
        Ok(true)
    }

    /// Runs `program` on one side of `interface`, in place of an earlier one of ours.
    pub(crate) fn attach_pinned(
        self,
        program: &mut SchedClassifier,
        interface: &str,
        side: TcAttachType,
        pin: &Path,
    ) -> Outcome<()> {
        if self.switch(program, pin)? {
            return Ok(());
        }
        if self == Self::Tcx {
            FdLink::try_from(add_link(program, interface, side)?)?.pin(pin)?;
            return Ok(());
        }
        set_filter(program, interface, side)?;
        // A filter needs no pin, but the next process finds the filtered interfaces by theirs.
        match symlink(".", pin) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Runs `program` on all that leaves `interface`. With tcx, it runs until the link is dropped.
    pub(crate) fn attach_egress(
        self,
        program: &mut SchedClassifier,
        interface: &str,
    ) -> Outcome<Option<SchedClassifierLink>> {
        match self {
            Self::Tcx => add_link(program, interface, TcAttachType::Egress).map(Some),
            Self::Clsact => set_filter(program, interface, TcAttachType::Egress).map(|()| None),
        }
    }

    /// Removes what an earlier process left with [`Self::attach_egress`], if anything.
    pub(crate) fn clear_egress(self, interface: &str) {
        if self == Self::Clsact {
            let _ = filter(interface, TcAttachType::Egress).map(Link::detach);
        }
    }
}

fn add_link(
    program: &mut SchedClassifier,
    interface: &str,
    side: TcAttachType,
) -> Outcome<SchedClassifierLink> {
    let first = TcAttachOptions::TcxOrder(LinkOrder::first());
    let id = program.attach_with_options(interface, side, first)?;
    Ok(program.take_link(id)?)
}

fn set_filter(program: &mut SchedClassifier, interface: &str, side: TcAttachType) -> Outcome<()> {
    // This fails if the interface has the qdisc. Any other cause fails the filter too.
    let _ = qdisc_add_clsact(interface);
    let options = NlOptions { priority: PRIORITY, handle: HANDLE, classid: None };
    let id = match program.attach_with_options(interface, side, TcAttachOptions::Netlink(options)) {
        Ok(id) => id,
        Err(error) => program.attach_to_link(filter(interface, side)?).map_err(|_| error)?,
    };
    // Dropping it would remove the filter. It owns no memory and no descriptor.
    mem::forget(program.take_link(id)?);
    Ok(())
}

fn filter(interface: &str, side: TcAttachType) -> io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(interface, side, PRIORITY, HANDLE, None)
}

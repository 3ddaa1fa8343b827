//! Attaching the programs. A pinned link holds its program, and the program holds its maps.

use std::path::Path;

use aya::programs::{
    LinkOrder, SchedClassifier, TcAttachType,
    links::{FdLink, PinnedLink},
    tc::TcAttachOptions,
};

use crate::Error;

/// Which traffic arrives on an interface.
#[derive(Debug, Clone, Copy)]
pub enum Direction {
    FromSandbox,
    FromNode,
}

pub struct Links(aya::Ebpf);

impl Links {
    pub(crate) fn verify(ebpf: &mut aya::Ebpf) -> Result<(), Error> {
        [Direction::FromSandbox, Direction::FromNode].into_iter().try_for_each(|direction| {
            let loaded = program(ebpf, direction)?.load();
            loaded.map_err(Error::during("load the eBPF program (this needs Linux 6.6 or later)"))
        })
    }

    pub(crate) fn new(ebpf: aya::Ebpf) -> Self {
        Self(ebpf)
    }

    /// Filters `interface`, in the calling thread's network namespace, until `pin` is removed.
    /// If `pin` exists, its link is switched to this program atomically.
    pub fn attach(
        &mut self,
        direction: Direction,
        interface: &str,
        pin: &Path,
    ) -> Result<(), Error> {
        let program = self.program(direction)?;
        let attach = |program: &mut SchedClassifier| -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
            if pin.exists() {
                let link = FdLink::from(PinnedLink::from_pin(pin)?).try_into()?;
                let id = program.attach_to_link(link)?;
                // Closing our descriptor detaches nothing: the pin holds the link.
                program.take_link(id)?;
                return Ok(());
            }
            let first = TcAttachOptions::TcxOrder(LinkOrder::first());
            let id = program.attach_with_options(interface, TcAttachType::Ingress, first)?;
            FdLink::try_from(program.take_link(id)?)?.pin(pin)?;
            Ok(())
        };
        attach(program)
            .map_err(Error::during("attach the eBPF program (this needs tcx, from Linux 6.6)"))
    }

    pub(crate) fn program(&mut self, direction: Direction) -> Result<&mut SchedClassifier, Error> {
        program(&mut self.0, direction)
    }
}

fn program(ebpf: &mut aya::Ebpf, direction: Direction) -> Result<&mut SchedClassifier, Error> {
    let name = match direction {
        Direction::FromSandbox => "from_sandbox",
        Direction::FromNode => "from_node",
    };
    let program = ebpf.program_mut(name).and_then(|program| program.try_into().ok());
    program.ok_or(name).map_err(Error::during("find an eBPF program"))
}

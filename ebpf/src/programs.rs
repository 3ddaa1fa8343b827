//! Loads and attaches the programs. An interface holds its program, and the program holds its maps.

use std::path::Path;

use aya::{
    programs::{
        ProgramType, SchedClassifier, TcAttachType, TestRun, TestRunOptions,
        tc::SchedClassifierLink,
    },
    sys::{BpfHelper, is_helper_supported},
};

use crate::{Error, hook::Hook};

pub(crate) const SWEEP: &str = "sweep";
pub(crate) const EXPIRE: &str = "expire";
pub(crate) const ADJUST: &str = "adjust";
pub(crate) const RENEW: &str = "renew";
const FROM_LANES: &str = "from_lanes";

/// Which traffic arrives on an interface.
#[derive(Debug, Clone, Copy)]
pub enum Direction {
    FromSandbox,
    FromNode,
    /// The rest are for pods, and bpf/pod.h describes them.
    FromPod,
    ToPod,
    /// It runs on what leaves the interface, and every other on what arrives.
    TowardPod,
    IntoEdge,
    OutOfEdge,
}

pub struct Programs {
    pub(crate) ebpf: aya::Ebpf,
    hook: Hook,
    limits_bandwidth: bool,
}

/// Limits the proxy's traffic to the bandwidth quota until it is dropped. It needs no pin, because
/// the proxy also ends with the daemon.
pub struct Throttle {
    _link: SchedClassifierLink,
}

/// A program that is never attached. The daemon runs it, to work on the maps inside the kernel.
pub(crate) struct Routine(SchedClassifier);

impl Routine {
    pub(crate) fn open(ebpf: &mut aya::Ebpf, name: &'static str) -> Result<Self, Error> {
        let info = program_named(ebpf, name)?.info();
        let program = info.and_then(|info| SchedClassifier::from_program_info(info, name.into()));
        program.map(Self).map_err(Error::during("open an eBPF program"))
    }

    /// Runs it on a frame that begins with `arguments`.
    pub(crate) fn run(&self, arguments: [u32; 2]) -> Result<u32, Error> {
        let mut frame = [0; 64];
        frame[..8].copy_from_slice(arguments.map(u32::to_ne_bytes).as_flattened());
        let options = TestRunOptions { data_in: Some(&frame), ..Default::default() };
        let ran = self.0.test_run(options).map_err(Error::during("update the table of flows"))?;
        Ok(ran.return_value)
    }
}

impl Programs {
    pub(crate) fn verify(ebpf: &mut aya::Ebpf, is_for_pods: bool) -> Result<(), Error> {
        let names = match is_for_pods {
            true => &["from_pod", "to_pod", "toward_pod", "into_edge", "out_of_edge"][..],
            false => &["from_sandbox", "from_node"],
        };
        names.iter().chain(&[FROM_LANES, SWEEP, EXPIRE, ADJUST, RENEW]).try_for_each(|name| {
            let loaded = program_named(ebpf, name)?.load();
            loaded.map_err(Error::during("load the eBPF program (this needs Linux 5.15 or later)"))
        })
    }

    pub(crate) fn new(ebpf: aya::Ebpf, limits_bandwidth: bool) -> Self {
        Self { ebpf, hook: Hook::probe(), limits_bandwidth }
    }

    /// Filters `interface`, in the calling thread's network namespace, for as long as it and `pin`
    /// exist. An earlier program of ours is replaced atomically.
    pub fn attach(
        &mut self,
        direction: Direction,
        interface: &str,
        pin: &Path,
    ) -> Result<(), Error> {
        let side = match direction {
            Direction::TowardPod => TcAttachType::Egress,
            _ => TcAttachType::Ingress,
        };
        let attached = self.hook.attach_pinned(self.program(direction)?, interface, side, pin);
        attached.map_err(Error::during(
            "attach the eBPF program (this needs tcx, or CONFIG_NET_CLS_BPF and CONFIG_NET_SCH_INGRESS)",
        ))
    }

    /// Does what [`Self::attach`] does, if `pin` alone leads to the interface. False if it does not.
    pub fn switch(&mut self, direction: Direction, pin: &Path) -> Result<bool, Error> {
        let switched = self.hook.switch(self.program(direction)?, pin);
        switched.map_err(Error::during("replace the eBPF program"))
    }

    /// Limits what the proxy sends out of `interface`, if there is a bandwidth quota.
    pub fn throttle(&mut self, interface: &str) -> Result<Option<Throttle>, Error> {
        if !self.limits_bandwidth {
            self.hook.clear_egress(interface);
            return Ok(None);
        }
        let link = self.hook.attach_egress(program_named(&mut self.ebpf, FROM_LANES)?, interface);
        link.map(|link| link.map(|_link| Throttle { _link }))
            .map_err(Error::during("limit a link's bandwidth"))
    }

    pub(crate) fn program(&mut self, direction: Direction) -> Result<&mut SchedClassifier, Error> {
        program(&mut self.ebpf, direction)
    }
}

/// Whether the kernel lacks the newest helper that the programs call, which is from Linux 5.13.
/// False if it does not say.
pub fn is_kernel_too_old() -> bool {
    let newest = BpfHelper::BPF_FUNC_for_each_map_elem;
    is_helper_supported(ProgramType::SchedClassifier, newest).is_ok_and(|has_it| !has_it)
}

/// Whether the node has a program of this name, whoever has loaded it.
pub fn is_program_loaded(name: &str) -> bool {
    aya::programs::loaded_programs().flatten().any(|program| program.name() == name.as_bytes())
}

fn program(ebpf: &mut aya::Ebpf, direction: Direction) -> Result<&mut SchedClassifier, Error> {
    let name = match direction {
        Direction::FromSandbox => "from_sandbox",
        Direction::FromNode => "from_node",
        Direction::FromPod => "from_pod",
        Direction::ToPod => "to_pod",
        Direction::TowardPod => "toward_pod",
        Direction::IntoEdge => "into_edge",
        Direction::OutOfEdge => "out_of_edge",
    };
    program_named(ebpf, name)
}

fn program_named<'a>(
    ebpf: &'a mut aya::Ebpf,
    name: &str,
) -> Result<&'a mut SchedClassifier, Error> {
    let program = ebpf.program_mut(name).and_then(|program| program.try_into().ok());
    program.ok_or(name).map_err(Error::during("find an eBPF program"))
}

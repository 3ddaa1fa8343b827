//! The command line.

use std::ffi::OsString;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

pub(crate) const USAGE: &str = "usage: execd [--listen ADDR:PORT --peer IP] -- ENTRYPOINT...";

pub(crate) struct Args {
    pub(crate) listen: Option<Listen>,
    pub(crate) program: OsString,
    pub(crate) arguments: Vec<OsString>,
}

pub(crate) struct Listen {
    pub(crate) address: SocketAddr,
    pub(crate) peer: IpAddr,
}

impl Args {
    pub(crate) fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let (mut address, mut peer) = (None, None);
        while let Some(word) = words.next() {
            match word.to_str() {
                Some("--") => break,
                Some(flag @ "--listen") => address = Some(value(flag, words.next())?),
                Some(flag @ "--peer") => peer = Some(value(flag, words.next())?),
                _ => return Err(format!("unknown option {}", word.display())),
            }
        }
        let listen = match (address, peer) {
            (Some(address), Some(peer)) => Some(Listen { address, peer }),
            (None, None) => None,
            _ => return Err("--listen and --peer must be given together".into()),
        };
        Ok(Self {
            listen,
            program: words.next().ok_or("no entrypoint was given")?,
            arguments: words.collect(),
        })
    }
}

fn value<T: FromStr<Err: Display>>(flag: &str, word: Option<OsString>) -> Result<T, String> {
    let word = word.ok_or_else(|| format!("{flag} needs a value"))?;
    let word = word.to_string_lossy();
    word.parse().map_err(|cause| format!("{flag} {word}: {cause}"))
}

//! The command line.

use std::ffi::OsString;
use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;
use std::str::FromStr;

pub(crate) const USAGE: &str = "\
usage: execd [--listen ADDR:PORT --peer IP] -- ENTRYPOINT...
       execd --listen ADDR:PORT --peer IP --hold
       execd --wait-for FILE";

pub(crate) struct Args {
    pub(crate) listen: Option<Listen>,
    /// `None` to hold until a request names one.
    pub(crate) entrypoint: Option<Command>,
    /// If set, execd only waits until this file exists, and exits with 0.
    pub(crate) wait_for: Option<PathBuf>,
}

pub(crate) struct Listen {
    pub(crate) address: SocketAddr,
    pub(crate) peer: IpAddr,
}

impl Args {
    pub(crate) fn parse(mut words: impl Iterator<Item = OsString>) -> Result<Self, String> {
        let mut address = None;
        let mut peer = None;
        let mut hold = false;
        while let Some(word) = words.next() {
            match word.to_str() {
                Some("--") => break,
                Some("--hold") => hold = true,
                Some(flag @ "--listen") => address = Some(value(flag, words.next())?),
                Some(flag @ "--peer") => peer = Some(value(flag, words.next())?),
                Some(flag @ "--wait-for") => {
                    let wait_for = Some(value(flag, words.next())?);
                    return match (address, peer, hold, words.next()) {
                        (None, None, false, None) => {
                            Ok(Self { listen: None, entrypoint: None, wait_for })
                        }
                        _ => Err("--wait-for goes with nothing else".into()),
                    };
                }
                _ => return Err(format!("unknown option {}", word.display())),
            }
        }
        let listen = match (address, peer) {
            (Some(address), Some(peer)) => Some(Listen { address, peer }),
            (None, None) => None,
            _ => return Err("--listen and --peer must be given together".into()),
        };
        let entrypoint = match (words.next(), hold) {
            (Some(program), false) => {
                let mut entrypoint = Command::new(program);
                entrypoint.args(words);
                Some(entrypoint)
            }
            (None, true) if listen.is_some() => None,
            (None, true) => return Err("--hold needs --listen".into()),
            (Some(_), true) => return Err("--hold takes no entrypoint".into()),
            (None, false) => return Err("no entrypoint was given".into()),
        };
        Ok(Self { listen, entrypoint, wait_for: None })
    }
}

fn value<T: FromStr<Err: Display>>(flag: &str, word: Option<OsString>) -> Result<T, String> {
    let word = word.ok_or_else(|| format!("{flag} needs a value"))?;
    let word = word.to_string_lossy();
    word.parse().map_err(|cause| format!("{flag} {word}: {cause}"))
}

//! Leaves the node's sandboxes to another process, or takes them back from one that has failed.

use super::{Local, disk_share::all_disks};
use crate::model::Handover;

impl Local {
    pub(super) async fn follow_handover(&self, stage: Handover) {
        match stage {
            // The other process would take our balloons for the sandboxes' own files.
            Handover::Begun => {
                let turn = self.balancing.clone().lock_owned().await;
                *self.paused_balancing.lock() = Some(turn);
                all_disks(&self.sandboxes, &self.volumes).iter().for_each(|disk| disk.deflate());
            }
            Handover::Failed => {
                self.setups.clear();
                self.paused_balancing.lock().take();
            }
            // A handle on a disk would keep its blocks after a delete. The sandboxes stay our
            // children until we exit, and only we can reap them.
            Handover::Done => {
                self.quota.forget_all();
                self.volumes.close();
                let sandboxes = std::mem::take(&mut *self.sandboxes.lock());
                for process in sandboxes.into_values().filter_map(|sandbox| sandbox.process) {
                    tokio::spawn(async move { process.wait().await });
                }
            }
        }
    }
}

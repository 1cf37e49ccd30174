//! Sampling the node's cards with hl-smi while a rank runs.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use hpurun_core::record::CardUse;
use hpurun_node::Node;
use hpurun_node::hl_smi::{self, Trouble};

/// Short runs get a few samples, and long ones are hardly disturbed.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);

pub struct Sampler {
    cards: Arc<Mutex<BTreeMap<u32, CardUse>>>,
    _running: mpsc::Sender<()>,
}

impl Sampler {
    pub fn start(node: &Node) -> Self {
        let (running, stopped) = mpsc::channel();
        let cards = Arc::new(Mutex::new(BTreeMap::new()));
        let (samples, node) = (Arc::clone(&cards), node.name.clone());
        thread::spawn(move || {
            let mut pause = FIRST_PAUSE;
            while stopped.recv_timeout(pause) == Err(mpsc::RecvTimeoutError::Timeout) {
                pause = LONGEST_PAUSE.min(pause * 2);
                let readings = match hl_smi::query() {
                    Ok(readings) => readings,
                    Err(Trouble::Complained(_)) => continue,
                    Err(Trouble::Absent | Trouble::Hung(_)) => return,
                };
                let mut samples = samples.lock().unwrap_or_else(PoisonError::into_inner);
                for reading in readings {
                    let card = samples.entry(reading.module_id).or_insert_with(|| CardUse {
                        node: node.clone(),
                        module_id: reading.module_id,
                        samples: 0,
                        mean_utilization_percent: 0.0,
                        peak_memory_mib: 0,
                        total_memory_mib: reading.total_mib,
                    });
                    card.samples += 1;
                    card.mean_utilization_percent +=
                        (reading.utilization - card.mean_utilization_percent) / f64::from(card.samples);
                    card.peak_memory_mib = card.peak_memory_mib.max(reading.used_mib);
                }
            }
        });
        Self { cards, _running: running }
    }

    /// Does not wait for a query that is under way.
    pub fn stop(self) -> Vec<CardUse> {
        self.cards.lock().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
    }
}

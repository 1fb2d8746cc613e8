//! Keeps device interrupts and unbound kernel work off the Primaries' cores.

mod record;

use std::path::Path;
use std::time::{Duration, Instant};

use manx_host::interrupts::{Irqbalance, MaskFile};
use manx_policy::interrupts::Room;
use manx_types::{CoreSet, Topology};

use self::record::{NAME, Record};
use crate::journal::{Journal, JournalError, Restored, Section};

/// A VM that is starting has every spare core for a moment, which is not worth following.
const SETTLING: Duration = Duration::from_secs(1);
const LOOK_PERIOD: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct Steering {
    record: Option<Record>,
    /// What an earlier agent changed, and could not be undone.
    leftovers: Vec<Record>,
    /// The shielded and the online cores, as of the last round.
    cores: [CoreSet; 2],
    /// `None` asks for a look at once.
    next_look: Option<Instant>,
    irqbalance: Option<Irqbalance>,
    pub notes: Vec<String>,
}

impl Steering {
    /// Undoes what an earlier agent left.
    pub fn restore(journal: &Journal, restored: &mut Restored) -> Result<Self, JournalError> {
        let mut left = Self { leftovers: journal.load(Section::Interrupts)?, ..Self::default() };
        left.stop(journal, restored).map(|()| left)
    }

    pub fn stop(&mut self, journal: &Journal, restored: &mut Restored) -> Result<(), JournalError> {
        self.leftovers.extend(self.record.take().filter(Record::has_changed_anything));
        // A later record's originals may be an earlier one's masks, so it is undone first.
        self.leftovers.reverse();
        self.leftovers.retain(|record| !record.undo(restored));
        self.leftovers.reverse();
        journal.save(Section::Interrupts, &self.leftovers)
    }

    /// Has the next round look at every mask.
    pub fn hasten(&mut self) {
        self.next_look = None;
    }

    pub fn dry_run(
        &mut self,
        shielded: CoreSet,
        sysroot: &Path,
        topology: &Topology,
    ) -> Vec<String> {
        if shielded.is_empty() {
            return Vec::new();
        }
        let (planned, writes) = self.plan(shielded, sysroot, topology);
        let describe = |(index, cores): (usize, _)| {
            format!("{NAME}: {}", record::describe(planned.masks[index].file, sysroot, cores))
        };
        writes.into_iter().map(describe).collect()
    }

    /// Keeps the masks off `shielded`. If that is empty, it puts them back.
    pub fn round(
        &mut self,
        shielded: CoreSet,
        sysroot: &Path,
        topology: &Topology,
        journal: &Journal,
    ) {
        let (now, cores) = (Instant::now(), [shielded, topology.online]);
        if std::mem::replace(&mut self.cores, cores) != cores {
            // Workloads that keep coming and going must not put off every look.
            self.next_look = self.next_look.map(|due| due.min(now + SETTLING));
        }
        if self.next_look.is_some_and(|due| now < due) {
            return;
        }
        self.notes.clear();
        let mut outcome = Restored::default();
        let saved = match shielded.is_empty() {
            true if self.record.is_none() => Ok(()),
            true => self.stop(journal, &mut outcome),
            false => self.steer(shielded, sysroot, topology, journal, &mut outcome),
        };
        let unsaved = saved.err().map(|error| format!("{NAME} stay where they are: {error}"));
        // A read-only /proc would refuse thousands of masks for the one reason.
        let problem = unsaved.or(outcome.failures.into_iter().next());
        self.next_look = Some(now + if problem.is_some() { RETRY_PERIOD } else { LOOK_PERIOD });
        self.notes.extend(problem);
    }

    fn steer(
        &mut self,
        shielded: CoreSet,
        sysroot: &Path,
        topology: &Topology,
        journal: &Journal,
        outcome: &mut Restored,
    ) -> Result<(), JournalError> {
        let (planned, writes) = self.plan(shielded, sysroot, topology);
        if self.record.as_ref() != Some(&planned) {
            let changed = Some(&planned).filter(|record| record.has_changed_anything());
            let all = Vec::from_iter(self.leftovers.iter().chain(changed));
            journal.save(Section::Interrupts, &all)?;
        }
        let masks = &mut self.record.insert(planned).masks;
        for (index, cores) in writes {
            let setting = &mut masks[index];
            let done = record::write(setting.file, sysroot, cores);
            setting.settle(cores, done.is_ok());
            match done {
                Ok(()) => {}
                Err(error) if setting.file.is_managed(&error) => setting.is_managed = true,
                Err(error) => {
                    let change = record::describe(setting.file, sysroot, cores);
                    outcome.failures.push(format!("{NAME}: cannot {change}: {error}"));
                }
            }
        }
        Ok(())
    }

    /// The record to journal, and the masks to write after that, by their indexes in it.
    fn plan(
        &mut self,
        shielded: CoreSet,
        sysroot: &Path,
        topology: &Topology,
    ) -> (Record, Vec<(usize, CoreSet)>) {
        let mut planned = Record::new(sysroot);
        let found = self.record.as_ref().unwrap_or(&planned).survey(topology);
        let room = Room::new(topology, shielded);
        let default = found.iter().find(|(setting, _)| setting.file == MaskFile::Default);
        let default = default.map_or(topology.online, |(setting, _)| setting.original);
        let targets = Vec::from_iter(found.iter().map(|(setting, _)| match setting.file {
            _ if setting.is_managed => None,
            MaskFile::Interrupt(_) => {
                room.for_interrupt(setting.original, setting.is_drivers, default)
            }
            _ => room.within(setting.original),
        }));

        // Finding irqbalance is slow, so that waits until a mask differs from the last look's.
        let is_news = found.iter().zip(&targets).any(|((setting, now), target)| {
            let known = self.record.as_ref().and_then(|record| record.get(setting.file));
            known.is_none_or(|known| known.original != setting.original)
                || target.is_some_and(|cores| cores != *now)
        });
        let running = self.irqbalance.take().filter(Irqbalance::is_running);
        self.irqbalance = running.or_else(|| is_news.then(|| Irqbalance::find(sysroot)).flatten());
        self.explain(shielded, &room, default);

        let mut writes = Vec::new();
        for ((mut setting, now), target) in found.into_iter().zip(targets) {
            let is_ours = self.irqbalance.is_none() || setting.file == MaskFile::Workqueues;
            let wanted = target.filter(|_| is_ours).unwrap_or(setting.original);
            let usable = wanted & topology.online;
            if usable != now & topology.online && !usable.is_empty() {
                writes.push((planned.masks.len(), wanted));
                setting.expect(wanted);
            }
            planned.masks.push(setting);
        }
        (planned, writes)
    }

    fn explain(&mut self, shielded: CoreSet, room: &Room, default: CoreSet) {
        // Where Primaries have every core, their owner expects them to take the interrupts.
        if room.cores().is_empty() {
            return;
        }
        if self.irqbalance.as_ref().is_some_and(|it| !it.banned().covers(shielded)) {
            self.notes.push(format!(
                "interrupts are left to irqbalance; stop it, or start it with \
                 IRQBALANCE_BANNED_CPULIST={shielded}"
            ));
        } else if self.irqbalance.is_none() && room.within(default).is_none() {
            self.notes.push(format!(
                "interrupts stay on Primaries' cores, because too few others are left; give \
                 `housekeeping_cpus` at least {} cores from {default}",
                room.needed_for(default)
            ));
        }
    }
}

//! The cores whose frequency each server may set, and the setting of it.
//!
//! While boosting is on, every other core is here too, to be held to the sustained frequency.
//!
//! A call cannot wait for a round, so each connection's thread sets frequencies itself. It can set
//! only the domains whose original settings a round has already written to the journal.

mod domain;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use manx_host::cpufreq::{self, Policy, Requests};
use manx_host::sysfs::{FileValue, read_value};
use manx_host::thread::Tid;
use manx_policy::pacing::frequencies::{FrequencySetting, FrequencyTable, PowerLaw};
use manx_protocol::config;
use manx_protocol::messages::power::{Account, FrequencyStatus, PoolStatus};
use manx_types::{CoreId, CoreSet, Khz};

use self::domain::ClockDomain;
use super::PowerInputs;

/// How often policies are read again, in case the operator has changed them.
const SCAN_INTERVAL: Duration = Duration::from_secs(2);
/// How long a domain is left alone once it has refused or ignored a frequency.
const BACKOFF: Duration = Duration::from_secs(300);
/// On a core that is less busy than this, the reported frequency mostly reflects waking from idle.
const BUSY_ENOUGH: f64 = 0.5;

#[derive(Clone, Debug, Default)]
pub(crate) struct SharedClocks(Arc<Mutex<Clocks>>);

/// A domain's pool and mean power over one round, while a server has set it.
#[derive(Debug)]
pub(super) struct Usage {
    pub cores: CoreSet,
    pub pool_khz: Khz,
    pub power: f64,
}

#[derive(Debug)]
struct Backoff {
    cores: CoreSet,
    note: String,
    until: Instant,
}

#[derive(Debug)]
struct Scan {
    at: Instant,
    servers: Vec<(Tid, CoreSet)>,
    config: config::Power,
    sustained: Option<Khz>,
}

#[derive(Debug, Default)]
pub(super) struct Clocks {
    domains: Vec<ClockDomain>,
    offers: BTreeMap<Tid, FrequencyTable>,
    /// The connection on which each server last set frequencies.
    connections: BTreeMap<Tid, usize>,
    backoffs: Vec<Backoff>,
    scanned: Option<Scan>,
    shortage: Option<&'static str>,
    /// Online cores whose clock cannot be set, on a machine where others' can.
    uncovered: CoreSet,
    /// By a policy's first core, the operator's requests as they were last probed.
    requests: BTreeMap<Option<CoreId>, Requests>,
}

fn machine_name(sysroot: &Path) -> String {
    let text = read_value(sysroot.join("proc/cpuinfo")).or_else(|| read_value("/proc/cpuinfo"));
    let line = text.iter().flat_map(|text| text.lines()).find(|it| it.starts_with("model name"));
    line.and_then(|line| line.split_once(':')).map_or("a CPU", |(_, name)| name.trim()).into()
}

impl SharedClocks {
    pub(super) fn lock(&self) -> MutexGuard<'_, Clocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn offer(&self, server: Tid) -> Option<FrequencyTable> {
        let clocks = self.lock();
        let is_open =
            clocks.domains.iter().all(|domain| domain.owner != Some(server) || domain.is_open);
        clocks.offers.get(&server).filter(|_| is_open).cloned()
    }

    /// Any of the server's cores that the settings leave out go back to their governor.
    pub fn set(
        &self,
        server: Tid,
        connection: usize,
        settings: &[FrequencySetting],
    ) -> Result<(), String> {
        let mut clocks = self.lock();
        let frequencies = clocks.offers.get(&server).ok_or("this process may set no frequency")?;
        let mut named = settings.iter().flat_map(|it| [it.pool_khz, it.khz]);
        if let Some(khz) =
            named.find(|&khz| frequencies.levels.iter().all(|level| level.khz != khz))
        {
            return Err(format!("{khz} is not on offer"));
        }
        clocks.connections.insert(server, connection);
        clocks.set(server, settings);
        Ok(())
    }

    /// Releases a server's cores when its connection ends, so that a crash leaves no core slow.
    pub fn disconnect(&self, server: Tid, connection: usize) {
        let mut clocks = self.lock();
        if clocks.connections.get(&server) == Some(&connection) {
            clocks.connections.remove(&server);
            clocks.set(server, &[]);
        }
    }
}

impl Clocks {
    fn set(&mut self, server: Tid, settings: &[FrequencySetting]) {
        self.attempt(|domain| {
            let setting = settings.iter().find(|setting| setting.cores.covers(domain.cores));
            if domain.owner == Some(server) {
                domain.setting = setting.map(|it| (it.pool_khz, it.khz));
            }
            domain.write()
        });
    }

    /// Every domain that `boosts` leaves out is held to `sustained`.
    pub fn bound(&mut self, sustained: Option<Khz>, boosts: &[(CoreSet, Khz)]) {
        self.attempt(|domain| {
            let own = boosts.iter().filter(|(cores, _)| cores.intersects(domain.cores));
            (domain.sustained, domain.boost) = (sustained, own.map(|it| it.1).max());
            domain.write()
        });
    }

    /// The domains that can exceed `sustained`, each with its highest frequency.
    pub fn above(&self, sustained: Khz) -> impl Iterator<Item = (CoreSet, Khz)> {
        let open = self.domains.iter().filter(|domain| domain.is_open);
        open.map(|domain| (domain.cores, domain.policies[0].max)).filter(move |it| it.1 > sustained)
    }

    /// Runs `action` on each open domain. One for which it fails is taken out of use for a while.
    fn attempt(&mut self, mut action: impl FnMut(&mut ClockDomain) -> Result<(), String>) {
        for domain in self.domains.iter_mut().filter(|domain| domain.is_open) {
            if let Err(problem) = action(domain) {
                // If this fails too, the next scan tries again.
                let _ = domain.free();
                (domain.is_open, self.scanned) = (false, None);
                let note =
                    format!("{problem}; it is left alone for {} minutes", BACKOFF.as_secs() / 60);
                self.backoffs.push(Backoff {
                    cores: domain.cores,
                    note,
                    until: Instant::now() + BACKOFF,
                });
            }
        }
    }

    pub fn check(&mut self, busy: &BTreeMap<CoreId, f64>) {
        self.attempt(|domain| {
            let shares = domain.policies[0].cores.iter().filter_map(|core| busy.get(&core));
            if shares.sum::<f64>() >= BUSY_ENOUGH { domain.check() } else { Ok(()) }
        });
    }

    pub fn take_usage(&mut self) -> Vec<Usage> {
        let usage = |domain: &mut ClockDomain| {
            let power = domain.take_power();
            Some(Usage { cores: domain.cores, pool_khz: domain.setting?.0, power })
        };
        self.domains.iter_mut().filter_map(usage).collect()
    }

    pub fn scan_soon(&mut self) {
        self.scanned = None;
    }

    /// Reads the policies again, and decides which domains each server has. Returns what to
    /// restore.
    pub fn scan(
        &mut self,
        config: &config::Power,
        inputs: &PowerInputs<'_>,
        sysroot: &Path,
    ) -> Vec<FileValue> {
        let is_current = |last: &Scan| {
            last.at.elapsed() < SCAN_INTERVAL
                && (&last.servers, last.config, last.sustained)
                    == (&inputs.servers, *config, inputs.sustained)
        };
        if self.scanned.as_ref().is_some_and(is_current) {
            return Vec::new();
        }
        self.attempt(ClockDomain::refresh);
        self.scanned = Some(Scan {
            at: Instant::now(),
            servers: inputs.servers.clone(),
            config: *config,
            sustained: inputs.sustained,
        });
        self.backoffs.retain(|backoff| Instant::now() < backoff.until);
        // Checked before the files are read, so that a domain which settles meanwhile is not
        // misread.
        let mut earlier =
            Vec::from_iter(self.domains.drain(..).map(|domain| (domain.is_changed(), domain)));
        let is_bounded = inputs.sustained.is_some();
        let policies =
            if config.frequency || is_bounded { Policy::read_all(sysroot) } else { Vec::new() };
        let has_driver = !policies.is_empty();
        self.uncovered = if has_driver { inputs.topology.online } else { CoreSet::default() };
        for (cores, policies) in domain::group(policies, inputs.topology) {
            self.uncovered -= cores;
            let owner = inputs.servers.iter().find(|(_, own)| own.covers(cores));
            let owner = owner.filter(|_| config.frequency).map(|it| it.0);
            if owner.is_none() && !is_bounded
                || self.backoffs.iter().any(|backoff| backoff.cores.intersects(cores))
            {
                continue;
            }
            let known = earlier.iter().position(|(is_changed, domain)| {
                domain.cores.intersects(cores) && (*is_changed || domain.reads_as(&policies))
            });
            match known.map(|index| (index, &earlier[index].1)) {
                None => self.domains.push(ClockDomain::new(cores, owner, policies)),
                Some((index, domain)) if (domain.cores, domain.owner) == (cores, owner) => {
                    self.domains.push(earlier.swap_remove(index).1);
                }
                // It stays under the sustained frequency as it changes hands.
                Some((index, domain)) if domain.cores == cores && is_bounded => {
                    let (_, mut domain) = earlier.swap_remove(index);
                    (domain.owner, domain.setting) = (owner, None);
                    self.domains.push(domain);
                }
                // It is put back first, and read again in the next round.
                Some(_) => self.scanned = None,
            }
        }
        let has_owned = self.domains.iter().any(|domain| domain.owner.is_some());
        self.shortage = match () {
            () if !config.frequency => None,
            () if !has_driver => Some("there is no cpufreq driver"),
            () if inputs.servers.is_empty() || has_owned || !self.backoffs.is_empty() => None,
            () => self.scanned.is_some().then_some("no server has a whole core to itself"),
        };
        self.make_offers(config, inputs, sysroot);
        let changed = earlier.iter().filter(|(is_changed, _)| *is_changed);
        changed.flat_map(|(_, domain)| domain.originals()).collect()
    }

    fn make_offers(&mut self, config: &config::Power, inputs: &PowerInputs<'_>, sysroot: &Path) {
        let earlier = std::mem::take(&mut self.offers);
        for &(server, _) in &inputs.servers {
            let domains = || self.domains.iter().filter(|domain| domain.owner == Some(server));
            let ceiling = inputs.sustained.unwrap_or(Khz(u32::MAX));
            let policies =
                domains().flat_map(|domain| &domain.policies).map(|it| it.under(ceiling));
            let policies = Vec::from_iter(policies);
            let steps = cpufreq::levels(&policies, Khz(config.min_mhz.saturating_mul(1000)));
            let Some(top) = steps.last() else { continue };
            let levels = FrequencyTable::levels(&steps, &PowerLaw::default());
            // The name is kept, because reading /proc/cpuinfo interrupts every core.
            let machine =
                match earlier.get(&server).filter(|frequencies| frequencies.levels == levels) {
                    Some(frequencies) => frequencies.machine.clone(),
                    None => format!("{} up to {top}", machine_name(sysroot)),
                };
            let domains = domains().map(|domain| domain.cores).collect();
            self.offers.insert(
                server,
                FrequencyTable { machine, levels, units: domains, switch_us: config.switch_us },
            );
        }
    }

    pub fn originals(&self) -> impl Iterator<Item = FileValue> {
        self.domains.iter().flat_map(ClockDomain::originals)
    }

    /// The closed domains that may be opened. One with a setting still to be restored may not,
    /// since what was read as its original is the agent's own value.
    fn openable<'a>(
        domains: &'a mut [ClockDomain],
        backoffs: &'a [Backoff],
        leftovers: &'a [FileValue],
    ) -> impl Iterator<Item = &'a mut ClockDomain> {
        domains.iter_mut().filter(|domain| {
            let is_left = |own: FileValue| leftovers.iter().any(|left| left.path == own.path);
            !domain.is_open
                && backoffs.iter().all(|backoff| !backoff.cores.intersects(domain.cores))
                && !domain.originals().any(is_left)
        })
    }

    /// Finds the true originals of new domains, now that what they read as is journaled. True if
    /// there were any.
    pub fn probe(&mut self, leftovers: &[FileValue]) -> bool {
        let domains = Self::openable(&mut self.domains, &self.backoffs, leftovers);
        let mut has_probed = false;
        for domain in domains.filter(|domain| domain.probed_at.is_none()) {
            (domain.probed_at, has_probed) = (Some(Instant::now()), true);
            for policy in &mut domain.policies {
                // A policy that refuses this refuses the first frequency too, which is reported.
                let core = policy.cores.iter().next();
                if policy.probe(self.requests.get(&core).copied()).is_ok() {
                    self.requests.insert(core, policy.requests);
                }
            }
        }
        has_probed
    }

    /// Lets domains be set, now that their originals are journaled.
    pub fn open(&mut self, leftovers: &[FileValue]) {
        let domains = Self::openable(&mut self.domains, &self.backoffs, leftovers);
        domains.for_each(|domain| domain.is_open = true);
    }

    /// Returns what must be put back.
    pub fn close(&mut self) -> Vec<FileValue> {
        let domains = std::mem::take(self).domains;
        domains
            .iter()
            .filter(|domain| domain.is_changed())
            .flat_map(ClockDomain::originals)
            .collect()
    }

    pub fn planned_changes(&self) -> impl Iterator<Item = String> {
        let is_wanted = self.scanned.as_ref().is_some_and(|scan| scan.config.frequency);
        let intention = "power: let servers set the frequency of their whole cores";
        let sustained = self.scanned.as_ref().and_then(|scan| scan.sustained);
        let ceiling = sustained.filter(|_| !self.domains.is_empty());
        let ceiling = ceiling.map(|khz| format!("power: hold every core to {khz}, but for boosts"));
        (is_wanted && self.shortage.is_none()).then(|| intention.into()).into_iter().chain(ceiling)
    }

    pub fn notes(&self) -> impl Iterator<Item = String> {
        let shortage = self.shortage.map(|why| format!("no frequency is set, because {why}"));
        let policies = self.domains.iter().flat_map(|domain| &domain.policies);
        let capped = CoreSet::from_iter(policies.filter(|it| it.is_capped()).map(|it| it.cores));
        let troubles = [
            (capped, "is capped by the firmware or the kernel, and not by `scaling_max_freq`"),
            (self.uncovered, "is left alone, because cpufreq's files for it cannot be read"),
        ];
        let troubles = troubles.into_iter().filter(|(cores, _)| !cores.is_empty());
        let troubles =
            troubles.map(|(cores, what)| format!("the frequency of core {cores} {what}"));
        self.backoffs.iter().map(|backoff| backoff.note.clone()).chain(shortage).chain(troubles)
    }

    pub fn describe(&self) -> Option<FrequencyStatus> {
        let owned = self.domains.iter().filter(|domain| domain.owner.is_some());
        let first = owned.clone().next()?;
        Some(FrequencyStatus {
            driver: first.policies[0].driver.clone(),
            method: first.policies[0].method().into(),
            cores: owned.map(|domain| domain.cores).collect(),
            levels_khz: self.offers.get(&first.owner?)?.levels.iter().map(|it| it.khz).collect(),
        })
    }

    pub fn pools(&self, account: impl Fn(Khz) -> Account) -> Vec<PoolStatus> {
        let mut pools = BTreeMap::new();
        for domain in &self.domains {
            let Some((khz, now)) = domain.setting else { continue };
            let (cores, boosted) = Default::default();
            let pool = pools.entry(khz).or_insert(PoolStatus {
                khz,
                cores,
                boosted,
                account: account(khz),
            });
            pool.cores |= domain.cores;
            if now > khz {
                pool.boosted |= domain.cores;
            }
        }
        pools.into_values().collect()
    }
}

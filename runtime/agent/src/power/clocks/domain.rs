//! Threads that share a clock, and the policies that set it.

use std::time::{Duration, Instant};

use manx_host::cpufreq::Policy;
use manx_host::sysfs::FileValue;
use manx_host::thread::Tid;
use manx_policy::pacing::frequencies::PowerLaw;
use manx_types::{CoreSet, Khz, Topology};

/// For this long after a write, the kernel may still report the old value.
const SETTLING: Duration = Duration::from_millis(200);
/// How often a limit of the platform's is read again while the agent's own hides it.
const REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// A setting counts as ignored once this many checks in a row find the core beyond `TOLERANCE`.
const MAX_MISMATCHES: u32 = 3;
const TOLERANCE: f64 = 0.15;

/// What the agent has written to a domain's cpufreq files.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Written {
    Free,
    /// The kernel's governor chooses the frequency, up to this limit.
    Under(Khz),
    At(Khz),
}

#[derive(Debug)]
pub(super) struct ClockDomain {
    pub cores: CoreSet,
    /// The server that may set it.
    pub owner: Option<Tid>,
    pub policies: Vec<Policy>,
    /// Its original settings are in the journal, so it may be changed.
    pub is_open: bool,
    /// When the platform's limits were last told from the operator's.
    pub probed_at: Option<Instant>,
    /// Its pool's frequency and its present one, while a server has set it.
    pub setting: Option<(Khz, Khz)>,
    /// While boosting is on, the limit that it exceeds only in a boost.
    pub sustained: Option<Khz>,
    pub boost: Option<Khz>,
    written: Written,
    written_at: Option<Instant>,
    mismatches: u32,
    /// The integral over time of its [`PowerLaw::added`] power, and the seconds that this covers.
    power_sums: [f64; 2],
    accrued_at: Instant,
}

/// Groups policies into clock domains. SMT siblings run at the higher of their two requests, and
/// one policy may cover several cores.
pub(super) fn group(policies: Vec<Policy>, topology: &Topology) -> Vec<(CoreSet, Vec<Policy>)> {
    let mut groups = Vec::<(CoreSet, Vec<Policy>)>::new();
    for policy in policies {
        let mut group = (topology.whole_cores(policy.cores) | policy.cores, vec![policy]);
        while let Some(index) = groups.iter().position(|(cores, _)| cores.intersects(group.0)) {
            let (cores, policies) = groups.remove(index);
            group = (cores | group.0, [policies, group.1].concat());
        }
        groups.push(group);
    }
    groups.retain(|(cores, policies)| *cores == policies.iter().map(|it| it.cores).collect());
    groups.sort_by_key(|(cores, _)| cores.iter().next());
    groups
}

impl ClockDomain {
    pub fn new(cores: CoreSet, owner: Option<Tid>, policies: Vec<Policy>) -> Self {
        Self {
            cores,
            owner,
            policies,
            is_open: false,
            probed_at: None,
            setting: None,
            sustained: None,
            boost: None,
            written: Written::Free,
            written_at: None,
            mismatches: 0,
            power_sums: [0.0; 2],
            accrued_at: Instant::now(),
        }
    }

    fn has_settled(&self) -> bool {
        self.written_at.is_none_or(|then| then.elapsed() >= SETTLING)
    }

    /// Whether its files may hold the agent's values, and not the operator's.
    pub fn is_changed(&self) -> bool {
        self.written != Written::Free || !self.has_settled()
    }

    pub fn originals(&self) -> impl Iterator<Item = FileValue> {
        self.policies.iter().flat_map(Policy::originals)
    }

    pub fn reads_as(&self, policies: &[Policy]) -> bool {
        self.policies.len() == policies.len()
            && self.policies.iter().zip(policies).all(|(own, other)| own.reads_as(other))
    }

    /// Finds out whether a limit of the platform's has been lifted, if that is due.
    pub fn refresh(&mut self) -> Result<(), String> {
        let is_due = self.probed_at.is_some_and(|then| then.elapsed() >= REFRESH_INTERVAL);
        if !is_due
            || self.written == Written::Free
            || !self.policies.iter().any(Policy::has_platform_limit)
        {
            return Ok(());
        }
        self.accrue();
        self.probed_at = Some(Instant::now());
        let refreshed = self.policies.iter_mut().try_for_each(Policy::refresh);
        refreshed.map_err(|error| format!("cannot read core {}'s limits: {error}", self.cores))?;
        self.written = Written::Free;
        self.write()
    }

    /// Its highest frequency outside a boost.
    fn top(&self) -> Khz {
        let policy = &self.policies[0];
        self.sustained.map_or(policy.max, |it| policy.max_under(it))
    }

    fn accrue(&mut self) {
        let now = Instant::now();
        let seconds = (now - std::mem::replace(&mut self.accrued_at, now)).as_secs_f64();
        let power = match self.written {
            Written::At(khz) => PowerLaw::default().added(self.policies[0].clamp(khz), self.top()),
            _ => 1.0,
        };
        self.power_sums = [self.power_sums[0] + power * seconds, self.power_sums[1] + seconds];
    }

    /// Its mean relative power since the last call.
    pub fn take_power(&mut self) -> f64 {
        self.accrue();
        let [weighted, seconds] = std::mem::take(&mut self.power_sums);
        if seconds > 0.0 { weighted / seconds } else { 1.0 }
    }

    /// A domain that its server runs below the top frequency has slack, so a boost does not raise
    /// it.
    fn wanted(&self) -> Written {
        match (self.setting, self.boost) {
            (Some((_, khz)), Some(_)) if khz < self.top() => Written::At(khz),
            (_, Some(khz)) => Written::At(self.policies[0].at_most(khz)),
            (Some((_, khz)), None) => Written::At(self.sustained.map_or(khz, |it| it.min(khz))),
            (None, None) => self.sustained.map_or(Written::Free, Written::Under),
        }
    }

    /// Brings its files into line with its setting and its bounds.
    pub fn write(&mut self) -> Result<(), String> {
        let (from, to) = (self.written, self.wanted());
        if from == to {
            return Ok(());
        }
        self.accrue();
        self.written_at = Some(Instant::now());
        let writes = self.policies.iter().flat_map(|policy| match (from, to) {
            (_, Written::Free) => policy.originals(),
            (_, Written::Under(khz)) => policy.capping(khz),
            (Written::At(from), Written::At(to)) => policy.change(Some(from), to),
            (_, Written::At(to)) => policy.change(None, to),
        });
        // A failure may come halfway, so it counts as changed from here on.
        self.written = if to == Written::Free { from } else { to };
        for write in writes {
            write.write().map_err(|error| format!("cannot {write}: {error}"))?;
        }
        self.written = to;
        Ok(())
    }

    /// Gives it back to its governor.
    pub fn free(&mut self) -> Result<(), String> {
        (self.setting, self.sustained, self.boost) = (None, None, None);
        self.write()
    }

    /// Checks that it runs at the frequency that was set. This means nothing for an idle domain.
    pub fn check(&mut self) -> Result<(), String> {
        let policy = &self.policies[0];
        let Some((_, asked)) = self.setting.filter(|_| self.has_settled() && self.boost.is_none())
        else {
            return Ok(());
        };
        let (Some(found), asked) = (policy.current(), policy.clamp(asked)) else { return Ok(()) };
        // The hardware may withhold turbo, so only the base frequency is required.
        let sure = policy.base.map_or(asked, |base| base.min(asked));
        let ratio = |to: Khz| f64::from(found.0) / f64::from(to.0);
        let is_off = ratio(asked) > 1.0 + TOLERANCE || ratio(sure) < 1.0 - TOLERANCE;
        self.mismatches = if is_off { self.mismatches + 1 } else { 0 };
        if self.mismatches < MAX_MISMATCHES {
            return Ok(());
        }
        Err(format!(
            "core {} was set to {asked} and runs at {found}; the BIOS, a power limit or another \
             program is deciding its frequency",
            self.cores
        ))
    }
}

//! A group's masks and limits, and their text.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use crate::sysfs::read_text;

/// The kernel takes at most a page in one write.
const DOMAINS_PER_LINE: usize = 200;

/// By resource and then by domain. Domains' ids can have gaps.
#[derive(Clone, Debug, Default, Eq, PartialEq)]
pub struct Schemata(pub BTreeMap<String, BTreeMap<u32, u32>>);

/// Caches have masks, and the other resources have numbers.
fn is_cache(resource: &str) -> bool {
    resource.starts_with('L')
}

pub fn show(resource: &str, value: u32) -> String {
    if is_cache(resource) { format!("{value:x}") } else { value.to_string() }
}

impl Schemata {
    pub(super) fn read(group: &Path) -> io::Result<Self> {
        let path = group.join("schemata");
        let unreadable =
            |line: &str| io::Error::other(format!("{} has the line {line:?}", path.display()));
        Self::parse(&read_text(&path)?).map_err(unreadable)
    }

    /// The error is the line that cannot be read.
    pub fn parse(text: &str) -> Result<Self, &str> {
        let mut schemata = Self::default();
        for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
            let (resource, domains) = line.split_once(':').ok_or(line)?;
            let radix = if is_cache(resource) { 16 } else { 10 };
            let domain = |text: &str| {
                let (id, value) = text.split_once('=')?;
                Some((id.trim().parse().ok()?, u32::from_str_radix(value.trim(), radix).ok()?))
            };
            let domains: Vec<_> =
                domains.split(';').map(domain).collect::<Option<_>>().ok_or(line)?;
            schemata.0.entry(resource.trim().to_owned()).or_default().extend(domains);
        }
        Ok(schemata)
    }

    pub fn get(&self, resource: &str, domain: u32) -> Option<u32> {
        self.0.get(resource)?.get(&domain).copied()
    }

    pub fn set(&mut self, resource: &str, domain: u32, value: u32) {
        self.0.entry(resource.to_owned()).or_default().insert(domain, value);
    }

    /// Each domain of a resource, with its value.
    pub fn domains(&self, resource: &str) -> impl Iterator<Item = (u32, u32)> + use<'_> {
        self.0.get(resource).into_iter().flatten().map(|(&domain, &value)| (domain, value))
    }

    pub fn values(&self) -> impl Iterator<Item = (&str, u32, u32)> {
        self.0.iter().flat_map(|(resource, domains)| {
            domains.iter().map(move |(&domain, &value)| (resource.as_str(), domain, value))
        })
    }

    /// The lines of a `schemata` file. Each fits in one write.
    pub fn lines(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for (resource, domains) in &self.0 {
            let pair = |(id, &value)| format!("{id}={}", show(resource, value));
            let pairs = Vec::from_iter(domains.iter().map(pair));
            let line = |pairs: &[String]| format!("{resource}:{}", pairs.join(";"));
            lines.extend(pairs.chunks(DOMAINS_PER_LINE).map(line));
        }
        lines
    }

    /// Describes the first value that differs in `found`. A domain that has gone offline is
    /// skipped.
    pub fn difference(&self, found: &Self) -> Option<String> {
        self.values().find_map(|(resource, domain, value)| {
            let other = found.get(resource, domain).filter(|&other| other != value)?;
            let (value, other) = (show(resource, value), show(resource, other));
            Some(format!("{resource}:{domain} is {other}, not {value}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_and_gaps_are_read_and_a_bad_line_is_named() {
        let schemata = Schemata::parse("    MB:0=  100;2=   50\n    L3:0=007ff;2=00010\n").unwrap();
        assert_eq!(schemata.lines(), ["L3:0=7ff;2=10", "MB:0=100;2=50"]);
        assert_eq!(Schemata::parse("L2:0=f\nL3:uninitialized"), Err("L3:uninitialized"));
    }

    #[test]
    fn fuzzed_schemata_that_pass_read_back_the_same() {
        manx_mutate::text(&["    MB:0=  100;2=   50\nL3CODE:0=007ff;2=00010\n"], |text| {
            let Ok(found) = Schemata::parse(text) else { return false };
            assert_eq!(Schemata::parse(&found.lines().join("\n")), Ok(found));
            true
        });
    }
}

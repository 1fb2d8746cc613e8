//! A scenario file or a preset, with its variants and sweeps, as a list of cases to run.

use std::path::{Path, PathBuf};

use indexmap::IndexMap;
use toml::Value;

use super::layers::{Layer, leaves};
use super::{Files, Scenario};
use crate::ModelError;

pub const DEFAULTS: &str = include_str!("../../presets/defaults.toml");
pub const PRESETS: [(&str, &str); 6] = [
    ("umanycore", include_str!("../../presets/umanycore.toml")),
    ("hardharvest", include_str!("../../presets/hardharvest.toml")),
    ("mosaic", include_str!("../../presets/mosaic.toml")),
    ("accelflow", include_str!("../../presets/accelflow.toml")),
    ("combined", include_str!("../../presets/combined.toml")),
    ("frequency", include_str!("../../presets/frequency.toml")),
];
pub(super) const VERSION: i64 = 1;
pub(super) const MAX_FILE_BYTES: u64 = 1 << 20;
const MAX_CASES: usize = 1000;

#[derive(Debug)]
pub struct Case {
    pub variant: String,
    /// Each swept key and its value here.
    pub point: IndexMap<String, String>,
    pub scenario: Scenario,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// Files are named from here.
    folder: PathBuf,
    base: Layer,
    variants: IndexMap<String, Layer>,
    /// Over the variants.
    flags: Layer,
    sweeps: IndexMap<String, (Vec<Value>, String)>,
}

fn listed<'a>(names: impl Iterator<Item = &'a str>) -> String {
    Vec::from_iter(names).join(", ")
}

/// What is not TOML is a string, so that a flag needs no quotes.
pub(super) fn flag_value(text: &str) -> Value {
    text.trim().parse().unwrap_or_else(|_| Value::String(text.trim().into()))
}

impl Plan {
    /// A file, or else a preset.
    pub fn open(name: &Path) -> Result<Self, ModelError> {
        let shown = name.display().to_string();
        if !name.is_file() && name.extension().is_none() && !name.has_root() {
            return Self::preset(&shown)
                .map_err(|problem| ModelError::invalid("there is no such file", problem));
        }
        let plan = Self::parse(&crate::read_text(name, MAX_FILE_BYTES)?, &shown)?;
        Ok(Self { folder: name.parent().unwrap_or(name).to_owned(), ..plan })
    }

    /// `name` is for errors.
    pub fn parse(text: &str, name: &str) -> Result<Self, ModelError> {
        Self::from_layer(Layer::parse(text, name)?)
    }

    /// `mosaic` has its variants, and `mosaic/baseline` is that variant alone.
    pub(crate) fn preset(name: &str) -> Result<Self, String> {
        let (stem, variant) = name.split_once('/').map_or((name, None), |(a, b)| (a, Some(b)));
        let known = || listed(PRESETS.iter().map(|(name, _)| *name));
        let found = PRESETS.iter().find(|(known, _)| *known == stem);
        let (_, text) =
            found.ok_or_else(|| format!("`{stem}` is none of the presets {}", known()))?;
        let mut plan =
            Self::from_layer(Layer::built_in(text)).map_err(|error| error.to_string())?;
        if let Some(variant) = variant {
            plan.keep_variants(&[variant])?;
            let chosen = std::mem::take(&mut plan.variants);
            plan.base.cover(&chosen[0]);
        }
        Ok(plan)
    }

    fn from_layer(mut layer: Layer) -> Result<Self, ModelError> {
        layer.take_version(VERSION)?;
        let mut plan = match layer.take_text("preset")? {
            Some(name) => Self::preset(&name).map_err(|why| layer.blame(&["preset"], why))?,
            None => Self { base: Layer::built_in(DEFAULTS), ..Self::default() },
        };
        if let Some(sweeps) = layer.take_table("sweep")? {
            plan.sweeps.clear();
            for (key, values) in leaves(&sweeps.table, "") {
                let (place, values) = (sweeps.place_of(&[&key]), values.as_array());
                let values = values.filter(|values| !values.is_empty()).cloned();
                let no_list = || {
                    ModelError::invalid(&place, format!("`{key}` needs a list of values to sweep"))
                };
                plan.sweeps.insert(key.clone(), (values.ok_or_else(no_list)?, place));
            }
        }
        if let Some(variants) = layer.take_table("variant")? {
            plan.replace_variants(variants)?;
        }
        if layer.table.contains_key("service") {
            plan.base.table.remove("service");
        }
        plan.base.cover(&layer);
        Ok(plan)
    }

    /// A variant may start `from` an earlier one, or from one of the preset's.
    fn replace_variants(&mut self, mut variants: Layer) -> Result<(), ModelError> {
        let inherited = std::mem::take(&mut self.variants);
        for name in Vec::from_iter(variants.table.keys().cloned()) {
            let mut own = variants.take_table(&name)?.unwrap_or_default();
            let mut whole = Layer::default();
            if let Some(from) = own.take_text("from")? {
                let unknown = || own.blame(&["from"], format!("no earlier variant is `{from}`"));
                whole.cover(self.variants.get(&from).or(inherited.get(&from)).ok_or_else(unknown)?);
            }
            whole.cover(&own);
            self.variants.insert(name, whole);
        }
        Ok(())
    }

    pub fn keep_variants(&mut self, names: &[impl AsRef<str>]) -> Result<(), String> {
        let pick = |name: &str| {
            let known = || listed(self.variants.keys().map(String::as_str));
            let found = self.variants.get(name).map(|layer| (name.to_owned(), layer.clone()));
            found.ok_or_else(|| format!("`{name}` is none of the variants {}", known()))
        };
        self.variants = names.iter().map(|name| pick(name.as_ref())).collect::<Result<_, _>>()?;
        Ok(())
    }

    pub fn set(&mut self, key: &str, value: &str) {
        self.sweeps.shift_remove(key);
        self.flags.cover(&Layer::single(key, flag_value(value), &format!("--set {key}")));
    }

    /// `values` are separated by commas.
    pub fn sweep(&mut self, key: &str, values: &str) {
        let values = values.split(',').map(flag_value).collect();
        self.sweeps.insert(key.into(), (values, format!("--sweep {key}")));
    }

    /// Every variant at the first point of the sweep, then at the next, and so on.
    pub fn cases(&self) -> Result<Vec<Case>, ModelError> {
        let mut points = vec![(IndexMap::new(), self.flags.clone())];
        for (key, (values, place)) in &self.sweeps {
            if points.len() * values.len() * self.variants.len().max(1) > MAX_CASES {
                return Err(ModelError::invalid(
                    place,
                    format!("the sweep has over {MAX_CASES} cases"),
                ));
            }
            let extend = |(point, layer): &(IndexMap<_, _>, Layer), value: &Value| {
                let (mut point, mut layer) = (point.clone(), layer.clone());
                point.insert(key.clone(), shown(value));
                layer.cover(&Layer::single(key, value.clone(), place));
                (point, layer)
            };
            let each =
                points.iter().flat_map(|point| values.iter().map(move |value| (point, value)));
            points = each.map(|(point, value)| extend(point, value)).collect();
        }
        let lone = IndexMap::from([("scenario".to_owned(), Layer::default())]);
        let variants = if self.variants.is_empty() { &lone } else { &self.variants };
        let (mut cases, mut files) = (Vec::new(), Files::new(&self.folder));
        for (point, top) in &points {
            for (variant, changes) in variants {
                let mut whole = self.base.clone();
                [changes, top].into_iter().for_each(|layer| whole.cover(layer));
                let scenario =
                    Scenario::from_layer(whole, &mut files).map_err(|error| match error {
                        ModelError::Invalid { place, problem } if variants.len() > 1 => {
                            ModelError::invalid(
                                place,
                                format!("{problem} (in the variant {variant})"),
                            )
                        }
                        _ => error,
                    })?;
                cases.push(Case { variant: variant.clone(), point: point.clone(), scenario });
            }
        }
        Ok(cases)
    }
}

fn shown(value: &Value) -> String {
    match value {
        Value::String(text) => text.clone(),
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Boolean(flag) => flag.to_string(),
        other => format!("{other:?}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_parameter_of_every_preset_names_its_source() {
        for (name, text) in
            PRESETS.into_iter().chain([("defaults", DEFAULTS), ("energy", crate::energy::PRESET)])
        {
            let is_value = |line: &&str| line.contains(" = ") && !line.starts_with(['#', ' ']);
            let is_structure =
                |line: &&str| ["from =", "preset ="].iter().any(|key| line.starts_with(key));
            for line in text.lines().filter(is_value).filter(|line| !is_structure(line)) {
                let marks = ["# §", "# Table", "# Assumed", "# Derived", "# Choice"];
                assert!(marks.iter().any(|mark| line.contains(mark)), "{name}: {line}");
            }
            assert!(
                ["defaults", "energy"].contains(&name)
                    || Plan::preset(name).unwrap().cases().is_ok(),
                "{name}"
            );
        }
    }

    #[test]
    fn fuzzed_scenarios_give_cases_or_are_refused() {
        let without_comments = |text: &str| {
            Vec::from_iter(text.lines().map(|line| line.split('#').next().unwrap())).join("\n")
        };
        let seeds = [PRESETS[2].1, PRESETS[5].1].map(without_comments);
        manx_mutate::text(&seeds.each_ref().map(String::as_str), |text| {
            Plan::parse(text, "fuzzed").and_then(|plan| plan.cases()).is_ok()
        });
    }
}

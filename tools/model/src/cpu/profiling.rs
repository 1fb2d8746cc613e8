//! Profiles a function in a tile, on one core, for the sizing code that the agent runs too.

use manx_policy::tiles::sizing::{self, Profile, SizeSearch, Sizes};
use manx_policy::tiles::{FunctionTraits, states};
use manx_types::caches::CacheGeometry;
use manx_types::masks;
use serde::Serialize;

use super::pipeline::FETCHES;
use super::probes::{self, warm_cycles};
use super::{CHUNKS, Processor, TILED, TileSizes};
use crate::ModelError;
use crate::scenario::{Plan, Program, Scenario};
use crate::settings::{Partitioning, Settings};
use crate::workers::Workers;

/// A node sees which pages are touched, and a synthetic stream uses a quarter of each.
const PAGE_BYTES_PER_USED_BYTE: u32 = 4;

/// `sizes` are chunks of all five structures, or else ways of the L2 and, if given, of the L3.
fn profile(settings: &Settings, program: &Program, sizes: &[u32]) -> Profile {
    let (mut processor, mut tile) = (Processor::new(settings, 1), [u32::BITS; TILED.len()]);
    tile[..sizes.len()].copy_from_slice(sizes);
    processor.classes = vec![[tile[0], tile[1]].map(masks::low)];
    processor.switch_to(0, 0, &tile);
    let cycles = warm_cycles(&mut processor, program);
    let (counts, lookups) = (processor.counts, probes::lookups(&processor.counts));
    let misses = |name: &&str| Some(lookups[name].misses as f64 / counts[FETCHES].max(1) as f64);
    Profile { cycles, misses: TILED[..sizes.len()].iter().map(misses).collect() }
}

fn size(settings: &Settings, program: &Program, whole: Sizes) -> SizeSearch {
    SizeSearch::new(whole, settings.tiles.slowdown).run(|sizes| profile(settings, program, sizes))
}

pub(crate) fn size_tiles(settings: &Settings, program: &Program) -> TileSizes {
    let (l2, l3) = (settings.machine.l2.ways, settings.machine.l3.ways);
    let mut tile = [l2, l3, CHUNKS, CHUNKS, CHUNKS];
    let sizes = match settings.tiles.mode {
        Partitioning::None => vec![states::unsized_ways(l2)],
        Partitioning::Cat if settings.tiles.switched => size(settings, program, vec![l2]).best(),
        Partitioning::Cat => size(settings, program, vec![l2, l3]).best(),
        Partitioning::Chunks => size(settings, program, vec![CHUNKS; TILED.len()]).best(),
    };
    tile[..sizes.len()].copy_from_slice(&sizes);
    tile
}

/// Ways of the L2 and the L3 for a function that a node has measured.
pub fn size_by_traits(
    traits: FunctionTraits,
    [l2, l3]: CacheGeometry,
    slowdown: f64,
) -> Result<Sizes, ModelError> {
    let [code, data] =
        [traits.code_kib, traits.data_kib].map(|kib| kib.div_ceil(PAGE_BYTES_PER_USED_BYTE));
    let text = format!(
        "tiles = {{ mode = 'cat', slowdown = {slowdown} }}\n\
         [machine]\ncores = 1\nl2 = {{ kib = {}, ways = {} }}\nl3 = {{ kib_per_core = {}, ways = {} }}\n\
         [service.function]\ninstructions = 2e6\n\
         footprint = {{ code_kib = {code}, data_kib = {data}, private_kib = 0 }}",
        l2.kib, l2.ways, l3.kib, l3.ways
    );
    let Scenario { settings, programs, .. } =
        Plan::parse(&text, "this machine's caches")?.cases()?.swap_remove(0).scenario;
    Ok(size(&settings, &programs[0], vec![l2.ways, l3.ways]).best())
}

#[derive(Debug, Serialize)]
pub struct Sizing {
    pub service: String,
    pub tier: &'static str,
    /// Of the L2 and the L3.
    pub ways: Sizes,
    pub profiles: usize,
    pub slowdown: f64,
    /// What a profile of every tile finds.
    pub exhaustive_ways: Option<Sizes>,
    /// The larger of the two caches' distances from that.
    pub steps_off: Option<usize>,
}

/// Each service's tile on CAT.
pub fn size_services(scenario: &Scenario, is_checked: bool, workers: Workers<'_>) -> Vec<Sizing> {
    let mut settings = scenario.settings.clone();
    settings.tiles.mode = Partitioning::Cat;
    let whole = [settings.machine.l2.ways, settings.machine.l3.ways];
    let services = Vec::from_iter(settings.service.keys().zip(&scenario.programs));
    workers.map(&services, |&(name, program)| {
        let sizer = size(&settings, program, whole.into());
        let (ways, least) = (sizer.best(), profile(&settings, program, &whole).cycles);
        let slowdown = |sizes: &[u32]| profile(&settings, program, sizes).cycles / least - 1.0;
        let mut all = sizing::all_sizes(&whole).into_iter().filter(|_| is_checked);
        let exhaustive_ways = all.find(|sizes| slowdown(sizes) <= settings.tiles.slowdown);
        let distance = |(&one, &other): (&u32, &u32)| {
            sizing::steps(one).count().abs_diff(sizing::steps(other).count())
        };
        Sizing {
            service: name.clone(),
            tier: "model",
            profiles: sizer.profiled(),
            slowdown: slowdown(&ways),
            steps_off: exhaustive_ways
                .as_ref()
                .and_then(|it| it.iter().zip(&ways).map(distance).max()),
            exhaustive_ways,
            ways,
        }
    })
}

//! The keys of the annotations that Manx adds to OpenWhisk's. [`super::annotations`] checks their
//! values.

pub const ALLOCATOR_ANNOTATION: &str = "allocator";
/// Composer sets this on the conductors that it deploys.
pub const COMPOSER_ANNOTATION: &str = "composerVersion";
pub const CORES_ANNOTATION: &str = "max-cores";
/// Holds a workflow from the SDK's builder.
pub const DEFINITION_ANNOTATION: &str = "workflow-definition";
pub const HANDLERS_ANNOTATION: &str = "max-handlers";
pub const ISOLATION_ANNOTATION: &str = "isolation";
/// If this is false, a Composer deployment runs through its conductor and is not compiled.
pub const NATIVE_ANNOTATION: &str = "native-workflow";
pub const NODE_ANNOTATION: &str = "node";
pub const NON_SPECULATIVE_ANNOTATION: &str = "non-speculative";
pub const PURE_ANNOTATION: &str = "pure-function";
pub const RESUME_ANNOTATION: &str = "resume";
pub const SHARING_ANNOTATION: &str = "share-import";
pub const SPECULATE_ANNOTATION: &str = "speculate";
/// The latency that 99% of invocations should keep within, in milliseconds.
pub const TARGET_ANNOTATION: &str = "slo-ms";
pub const TILE_ANNOTATION: &str = "cache-tile";
pub const TRANSACTION_ANNOTATION: &str = "transaction";

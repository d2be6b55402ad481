//! The kind "order" as several releases have it. SHOP_CHANGE says which release this is.

use std::fs;

use headgate::{Registry, Task};
use schemars::{JsonSchema, schema_for};
use serde::{Deserialize, Serialize};

use crate::{Result, tasks::handle};

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Speed {
    Slow,
    Fast,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum OnlySlow {
    Slow,
}

macro_rules! job {
    ($name:ident, $kind:tt, $($field:ident: $type:ty),*) => {
        #[derive(Serialize, Deserialize, JsonSchema, Task)]
        #[task(kind = $kind)]
        struct $name { $($field: $type),* }
    };
}

type Tags = Vec<String>;
type Note = Option<String>;

job!(Resize, "resize", width: i64);
job!(Refund, "refund", cents: i64);
job!(Order, "order", speed: Speed, tags: Tags, note: Note);
job!(Moved, "billing.order", speed: Speed, tags: Tags, note: Note);
job!(WithOptional, "order", speed: Speed, tags: Tags, note: Note, gift: Note);
job!(WithRequired, "order", speed: Speed, tags: Tags, note: Note, count: i64);
job!(Renamed, "order", speed: Speed, tags: Tags, remark: Note);
job!(RequiredRenamed, "order", pace: Speed, tags: Tags, note: Note);
job!(Retyped, "order", speed: Speed, tags: Tags, note: Option<i64>);
job!(Narrowed, "order", speed: OnlySlow, tags: Tags, note: Note);

/// A release's handlers, and the schema of each kind.
pub struct Release {
    pub registry: Registry,
    schemas: Vec<(&'static str, String)>,
}

impl Release {
    pub fn with(change: &str) -> Result<Self> {
        let release = Self { registry: Registry::new(), schemas: Vec::new() }.add::<Resize>()?;
        match change {
            "none" => release.add::<Order>(),
            "add-handler" => release.add::<Order>()?.add::<Refund>(),
            "remove-handler" => Ok(release),
            "move-handler" => release.add::<Moved>(),
            "add-optional" => release.add::<WithOptional>(),
            "add-required" => release.add::<WithRequired>(),
            "rename" => release.add::<Renamed>(),
            "rename-required" => release.add::<RequiredRenamed>(),
            "change-type" => release.add::<Retyped>(),
            "remove-enum-member" => release.add::<Narrowed>(),
            _ => Err(format!("unknown change {change}").into()),
        }
    }

    fn add<T: Task + Serialize + JsonSchema>(mut self) -> Result<Self> {
        self.registry.register(handle::<T>)?;
        self.schemas.push((T::TYPE, serde_json::to_string(&schema_for!(T))?));
        Ok(self)
    }

    pub fn export(&self) -> Result<()> {
        fs::create_dir("schemas")?;
        for (kind, schema) in &self.schemas {
            fs::write(format!("schemas/{kind}.json"), schema)?;
        }
        Ok(())
    }
}

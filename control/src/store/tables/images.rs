//! OCI images. Their layers are in the hosts' caches.

use jiff::Timestamp;
use porthole_config::Name;
use porthole_images::manifest::{Defaults, Manifest};
use porthole_wire::images::ImageId;

use crate::error::Result;
use crate::store::sql::row::{Json, Row};
use crate::store::transaction::Tx;

#[derive(Clone)]
pub(crate) struct ImageRow {
    pub(crate) tenant: Name,
    /// The same as `source` if the image has no name. A source's full form is never a valid name.
    pub(crate) name: String,
    pub(crate) source: String,
    pub(crate) manifest: Manifest,
    pub(crate) defaults: Defaults,
    pub(crate) created_at: Timestamp,
    pub(crate) used_at: Timestamp,
}

impl Tx<'_> {
    pub(crate) fn put_image(&self, row: &ImageRow) -> Result<()> {
        self.require_room_for_image(&row.tenant, &row.name)?;
        let sql = "INSERT INTO images (tenant, name, source, digest, manifest, defaults, created_at, used_at)
                   VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?7) ON CONFLICT (tenant, name)
                   DO UPDATE SET source = ?3, digest = ?4, manifest = ?5, defaults = ?6, created_at = ?7, used_at = ?7";
        let ImageRow { tenant, name, source, manifest, defaults, created_at, .. } = row;
        self.write(
            sql,
            (tenant, name, source, &manifest.digest, &manifest.text, Json(defaults), created_at.as_second()),
        )
    }

    pub(crate) fn mark_image_used(&self, tenant: &Name, name: &str) -> Result<()> {
        let sql = "UPDATE images SET used_at = ? WHERE tenant = ? AND name = ?";
        self.write(sql, (Timestamp::now().as_second(), tenant, name))
    }

    pub(crate) fn image(&self, tenant: &Name, name: &str) -> Result<Option<ImageRow>> {
        self.row("SELECT * FROM images WHERE tenant = ? AND name = ?", (tenant, name), read)
    }

    pub(crate) fn images(&self, tenant: &Name) -> Result<Vec<ImageRow>> {
        self.rows("SELECT * FROM images WHERE tenant = ? ORDER BY name", [tenant], read)
    }

    pub(crate) fn delete_image(&self, tenant: &Name, name: &str) -> Result<()> {
        self.write("DELETE FROM images WHERE tenant = ? AND name = ?", (tenant, name))
    }

    pub(crate) fn delete_unnamed_images(&self, unused_since: Timestamp) -> Result<()> {
        self.write("DELETE FROM images WHERE name = source AND used_at < ?", [unused_since.as_second()])
    }

    /// Of all tenants.
    pub(crate) fn image_ids(&self) -> Result<Vec<ImageId>> {
        let read =
            |row: &Row<'_>| Ok(ImageId { tenant: row.parsed("tenant")?, digest: row.parsed("digest")? });
        self.rows("SELECT DISTINCT tenant, digest FROM images", (), read)
    }
}

fn read(row: &Row<'_>) -> Result<ImageRow> {
    Ok(ImageRow {
        tenant: row.parsed("tenant")?,
        name: row.get("name")?,
        source: row.get("source")?,
        manifest: Manifest::parse(row.get("manifest")?)?,
        defaults: row.json("defaults")?,
        created_at: row.time("created_at")?,
        used_at: row.time("used_at")?,
    })
}

//! The copies of images in the archive.

use porthole_config::{Digest, Name};
use porthole_wire::images::{ArchivedImage, ImageId};
use porthole_wire::migration::MigrationId;

use crate::error::Result;
use crate::store::sql::row::Row;
use crate::store::transaction::Tx;

impl Tx<'_> {
    /// `None` unless the image's object is complete.
    pub(crate) fn archived_image(&self, tenant: &Name, digest: &Digest) -> Result<Option<ArchivedImage>> {
        let sql = "SELECT id, manifest FROM archived_images JOIN images USING (tenant, digest)
                   WHERE tenant = ? AND digest = ? AND is_done = 1 LIMIT 1";
        let found = self.row(sql, (tenant, digest), |row| Ok((row.parsed("id")?, row.get("manifest")?)))?;
        found.map(|(id, manifest)| self.image_object(id, tenant.clone(), manifest)).transpose()
    }

    pub(crate) fn image_object(
        &self,
        id: MigrationId,
        tenant: Name,
        manifest: String,
    ) -> Result<ArchivedImage> {
        Ok(ArchivedImage { key: self.archive_key(&id, &id)?, id, tenant, manifest })
    }

    /// The images that the archive lacks, each with the text of its manifest.
    pub(crate) fn unarchived_images(&self) -> Result<Vec<(ImageId, String)>> {
        let sql = "SELECT DISTINCT tenant, digest, manifest FROM images
                   WHERE (tenant, digest) NOT IN (SELECT tenant, digest FROM archived_images WHERE is_done = 1)";
        self.rows(sql, (), |row| Ok((read(row)?, row.get("manifest")?)))
    }

    /// Returns the object of an earlier attempt, which the caller must have deleted.
    pub(crate) fn begin_image_upload(
        &self,
        image: &ImageId,
        id: &MigrationId,
    ) -> Result<Option<MigrationId>> {
        let image = (&image.tenant, &image.digest);
        let earlier =
            self.row("SELECT id FROM archived_images WHERE tenant = ? AND digest = ?", image, |row| {
                row.parsed("id")
            })?;
        self.write("DELETE FROM archived_images WHERE tenant = ? AND digest = ?", image)?;
        self.write(
            "INSERT INTO archived_images (id, tenant, digest, is_done) VALUES (?, ?, ?, 0)",
            (id, image),
        )
        .map(|()| earlier)
    }

    /// Returns false if the object is no longer wanted.
    pub(crate) fn finish_image_upload(&self, id: &MigrationId) -> Result<bool> {
        self.write_changed("UPDATE archived_images SET is_done = 1 WHERE id = ?", [id])
    }

    /// Forgets the objects whose images have been deleted. The caller must have the objects deleted.
    pub(crate) fn take_unused_image_objects(&self) -> Result<Vec<MigrationId>> {
        let unused = "FROM archived_images WHERE (tenant, digest) NOT IN (SELECT tenant, digest FROM images)";
        let ids = self.rows(&format!("SELECT id {unused}"), (), |row| row.parsed("id"))?;
        self.write(&format!("DELETE {unused}"), ()).map(|()| ids)
    }
}

fn read(row: &Row<'_>) -> Result<ImageId> {
    Ok(ImageId { tenant: row.parsed("tenant")?, digest: row.parsed("digest")? })
}

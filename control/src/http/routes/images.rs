//! Routes for OCI images.

use axum::Json;
use porthole_api::model::{Image, ImagePull, NewImage};

use crate::error::{Error, Result};
use crate::http::extract::{Body, Call, Id};
use crate::http::responses::{Created, Reply, created};
use crate::ops::images;

/// Pull an image, and give it a name. Responds when sandboxes can be created from the image.
#[utoipa::path(post, path = "/v1/images", tag = "images", request_body = NewImage,
    responses((status = 201, body = Image), Error))]
pub(crate) async fn add_image(call: Call, Body(new): Body<NewImage>) -> Result<Created<Image>> {
    images::add(&call.leader, &call.key, call.tenant, new).await.map(created)
}

/// List images.
#[utoipa::path(get, path = "/v1/images", tag = "images", responses((status = 200, body = Vec<Image>), Error))]
pub(crate) async fn list_images(call: Call) -> Reply<Vec<Image>> {
    images::list(&call.leader.queue, call.tenant).await.map(Json)
}

/// Delete an image. Sandboxes that were created from the image are not affected.
#[utoipa::path(delete, path = "/v1/images/{name}", tag = "images", params(("name" = String, Path)),
    responses((status = 200, body = Image), Error))]
pub(crate) async fn delete_image(call: Call, Id(name): Id) -> Reply<Image> {
    images::delete(&call.leader, call.tenant, name).await.map(Json)
}

/// Show the progress of the images that hosts are getting, for `POST /v1/images` or for new sandboxes.
#[utoipa::path(get, path = "/v1/image-pulls", tag = "images", responses((status = 200, body = Vec<ImagePull>), Error))]
pub(crate) async fn list_image_pulls(call: Call) -> Json<Vec<ImagePull>> {
    Json(call.leader.pulls.of(&call.tenant))
}

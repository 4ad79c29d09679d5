//! An application with its own sqlx. It compiles only if sendoff resolves to the same one.

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let pool = sqlx::PgPool::connect(&std::env::var("DATABASE_URL")?).await?;
    let sendoff = sendoff::postgres::from_pool(pool.clone()).await?;
    let mut transaction = pool.begin().await?;
    sendoff.publish_on_commit(&mut transaction, sendoff::Envelope::new("order.placed", &7)?).await?;
    Ok(transaction.commit().await?)
}

-- name: CreateOrder :one
INSERT INTO orders (item) VALUES ($1) RETURNING id;

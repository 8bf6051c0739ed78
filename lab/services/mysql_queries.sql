-- name: CreateOrder :execlastid
INSERT INTO orders (item) VALUES (?);

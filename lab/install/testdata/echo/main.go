package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/labstack/echo/v5"
	"github.com/labstack/echo/v5/middleware"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupeecho"
	"github.com/idemhttp/idem/dedupe/sqlite"
)

func main() {
	store, err := dedupe.Open(context.Background(), sqlite.File("shop.db"))
	if err != nil {
		log.Fatal(err)
	}
	defer store.Close()
	if _, err := store.DB().Exec(`CREATE TABLE orders (id INTEGER PRIMARY KEY, item TEXT)`); err != nil {
		log.Fatal(err)
	}

	e := echo.New()
	e.HTTPErrorHandler = func(c *echo.Context, err error) { _ = c.String(http.StatusPaymentRequired, err.Error()) }
	e.Use(middleware.Recover(), middleware.BasicAuth(func(c *echo.Context, user, password string) (bool, error) {
		c.Set("user", user)
		return password == "secret", nil
	}))
	e.Use(dedupeecho.Middleware(store, func(c *echo.Context) string { return c.Get("user").(string) }))
	e.POST("/orders/:item", func(c *echo.Context) error {
		id, err := insertOrder(c.Request().Context(), c.Param("item"))
		if c.Param("item") == "gold" {
			err = errors.New("declined")
		}
		if err != nil {
			return err
		}
		return c.String(http.StatusCreated, fmt.Sprint("order ", id))
	})
	postOrders(e)
}

func insertOrder(ctx context.Context, item string) (id int, err error) {
	err = dedupe.TxFrom(ctx).QueryRowContext(ctx, `INSERT INTO orders (item) VALUES ($1) RETURNING id`, item).Scan(&id)
	return id, err
}

func postOrders(handler http.Handler) {
	server := httptest.NewServer(handler)
	defer server.Close()
	for _, item := range []string{"tea", "tea", "gold", "coffee"} {
		req, err := http.NewRequest(http.MethodPost, server.URL+"/orders/"+item, nil)
		if err != nil {
			log.Fatal(err)
		}
		req.Header.Set("Idempotency-Key", item)
		req.SetBasicAuth("alice", "secret")
		resp, err := server.Client().Do(req)
		if err != nil {
			log.Fatal(err)
		}
		body, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		fmt.Println(resp.StatusCode, string(body))
	}
}

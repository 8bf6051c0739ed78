package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/gin-gonic/gin"

	"github.com/idemhttp/idem/dedupe"
	"github.com/idemhttp/idem/dedupe/dedupegin"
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

	gin.SetMode(gin.ReleaseMode)
	engine := gin.New()
	engine.Use(gin.Recovery(), renderErrors, gin.BasicAuth(gin.Accounts{"alice": "secret"}))
	engine.Use(dedupegin.Middleware(store, func(c *gin.Context) string { return c.GetString(gin.AuthUserKey) }))
	engine.POST("/orders/:item", func(c *gin.Context) {
		c.Status(http.StatusCreated)
		id, err := insertOrder(c.Request.Context(), c.Param("item"))
		if c.Param("item") == "gold" {
			err = errors.New("declined")
		}
		if err != nil {
			_ = c.Error(err)
			return
		}
		fmt.Fprint(c.Writer, "order ", id)
	})
	postOrders(engine)
}

func renderErrors(c *gin.Context) {
	c.Next()
	if err := c.Errors.Last(); err != nil {
		c.String(http.StatusPaymentRequired, err.Error())
	}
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
